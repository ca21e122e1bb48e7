//! Which tokens Whisper may pick in each step.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use opweave::Tensor;
use serde::Deserialize;

/// A model's `generation_config.json`.
#[derive(Deserialize)]
pub(crate) struct Rules {
    pub(crate) decoder_start_token_id: i64,
    pub(crate) eos_token_id: i64,
    pub(crate) max_length: u32,
    /// The timestamps come after it.
    no_timestamps_token_id: usize,
    #[serde(default)]
    suppress_tokens: Vec<usize>,
    #[serde(default)]
    begin_suppress_tokens: Vec<usize>,
    /// Empty for a model that knows only English.
    #[serde(default)]
    lang_to_id: HashMap<String, usize>,
    #[serde(default)]
    task_to_id: HashMap<String, usize>,
}

impl Rules {
    /// A row for each of the first steps, which pick the language and the task, and one for the rest.
    /// Without a language the model may pick any, which is how Whisper detects it.
    pub(crate) fn allowed(&self, vocabulary: usize, language: Option<&str>) -> Result<Tensor> {
        let only = |ids: &[usize]| (0..vocabulary).map(|id| ids.contains(&id)).collect();
        let text_without = |ids: &[usize]| {
            let is_allowed = |id| id < self.no_timestamps_token_id && !ids.contains(&id);
            (0..vocabulary).map(is_allowed).collect()
        };
        let mut rows: Vec<Vec<bool>> = Vec::new();
        if self.lang_to_id.is_empty() {
            ensure!(language.is_none_or(|code| code == "en"), "this model knows only English");
        } else {
            let task = self.task_to_id.get("transcribe").context("the model cannot transcribe")?;
            rows.extend([only(&self.languages(language)?), only(&[*task])]);
        }
        rows.push(only(&[self.no_timestamps_token_id]));
        rows.push(text_without(&[&*self.suppress_tokens, &self.begin_suppress_tokens].concat()));
        rows.push(text_without(&self.suppress_tokens));
        Ok(Tensor::new(&[rows.len(), vocabulary], rows.concat())?)
    }

    fn languages(&self, code: Option<&str>) -> Result<Vec<usize>> {
        let Some(code) = code else { return Ok(self.lang_to_id.values().copied().collect()) };
        let id = self.lang_to_id.get(&format!("<|{code}|>"));
        Ok(vec![*id.with_context(|| format!("the model has no language with the code `{code}`"))?])
    }
}
