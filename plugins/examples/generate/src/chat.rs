//! Chat templates, which put a question in the form that a model was trained to answer.

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, context};
use opweave_generate::Model;
use serde_json::Value;

/// The prompt that asks the model a question, or `None` if it has no chat template.
pub(crate) fn prompt(model: &Model, question: &str) -> Result<Option<String>> {
    let config: Value = model.json("tokenizer_config.json")?;
    let inline = config["chat_template"].as_str().map(String::from);
    let template = inline.or_else(|| model.text("chat_template.jinja").ok());
    let prompt = template.map(|template| render(&template, &config, question)).transpose();
    prompt.context("cannot use the model's chat template, which --raw leaves out")
}

fn render(template: &str, config: &Value, question: &str) -> Result<String> {
    // As the `transformers` package sets Jinja up.
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);

    let token = |name: &str| config[name].as_str().or(config[name]["content"].as_str());
    let variables = context! {
        messages => [context! { role => "user", content => question }],
        add_generation_prompt => true,
        bos_token => token("bos_token").unwrap_or_default(),
        eos_token => token("eos_token").unwrap_or_default(),
    };
    Ok(jinja.render_str(template, variables)?)
}

#[test]
fn a_template_may_use_special_tokens_and_the_methods_of_python() {
    let template = "{{ bos_token }}{% for message in messages %}\n\
                    {{ message['role'].upper() }}: {{ message.content.strip() + eos_token }}\n  \
                    {% endfor %}{% if add_generation_prompt %}BOT:{% endif %}";
    let config = serde_json::json!({ "bos_token": { "content": "<s>" }, "eos_token": "</s>" });
    assert_eq!(render(template, &config, " 1 < 2? ").unwrap(), "<s>USER: 1 < 2?</s>\nBOT:");
}
