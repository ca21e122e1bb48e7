//! The programs `generate` and `transcribe`, on tiny models whose tokens are the digits.

use std::fs;
use std::path::Path;
use std::process::Command;

use opweave_tests::built;
use opweave_tests::onnx::{self, F32, I64, Message, attr, integers, node, value, weights};
use serde_json::{Value, json};
use tempfile::TempDir;

const BOOL: i64 = 9;

/// A model's folder with a tokenizer, in which 7, 8 and 9 are special.
fn folder(files: &[(&str, Value)]) -> TempDir {
    let vocabulary: Value = (0..10).map(|id| (id.to_string(), id)).collect();
    let special = [7, 8, 9].map(|id| {
        json!({
            "id": id, "content": id.to_string(), "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let tokenizer = json!({
        "model": { "type": "WordLevel", "unk_token": "0", "vocab": vocabulary },
        "pre_tokenizer": { "type": "Whitespace" },
        "added_tokens": special,
    });
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files.iter().chain([&("tokenizer.json", tokenizer)]) {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    folder
}

/// A decoder whose logits are highest for the digit nearest to the value `goal`.
fn save_decoder(path: &Path, mut inputs: Vec<Message>, nodes: Vec<Message>, caches: &str) {
    inputs.push(value("input_ids", I64, "batch,new"));
    let constants = [weights("digits", &[1, 1, 10]), integers("column", &[1, 1, -1, 1])];
    let mut all = vec![
        node("floats = Cast(input_ids)").attr("to", attr::int(F32)),
        node("new = Reshape(floats,column)"),
    ];
    all.extend(nodes);
    all.extend(["off = Sub(digits,goal)", "far = Abs(off)", "logits = Neg(far)"].map(node));
    let graph = onnx::graph(inputs, constants, all, &format!("logits,{caches}"));
    fs::write(path, onnx::model(graph).encode()).unwrap();
}

fn cache(name: &str) -> Message {
    value(&format!("past_key_values.{name}"), F32, "batch,1,past,1")
}

fn append(name: &str) -> Message {
    node(&format!("present.{name} = Concat(past_key_values.{name},new)")).attr("axis", attr::int(2))
}

fn sum(line: &str) -> Message {
    node(line).attr("keepdims", attr::int(0))
}

/// Its next token is the sum of all tokens so far, which it knows from its cache if it has one.
fn adder(has_cache: bool) -> TempDir {
    let template = "1 {{ messages[0].content }}";
    let folder = folder(&[
        ("generation_config.json", json!({ "eos_token_id": [8, 9] })),
        ("tokenizer_config.json", json!({ "chat_template": template })),
    ]);
    let path = folder.path().join("model.onnx");
    if has_cache {
        let inputs = vec![value("attention_mask", I64, "batch,all"), cache("0.key")];
        let nodes = vec![append("0.key"), sum("goal = ReduceSum(present.0.key)")];
        save_decoder(&path, inputs, nodes, "present.0.key");
    } else {
        save_decoder(&path, vec![], vec![sum("goal = ReduceSum(new)")], "");
    }
    folder
}

/// Counts up to the end token, 7, from the length of its cache for silence, and from 2 more for sound.
/// Like Whisper, it returns the encoder's cache only from its first step.
fn whisper(multilingual: bool) -> TempDir {
    let mut rules = json!({
        "decoder_start_token_id": 9, "eos_token_id": 7, "no_timestamps_token_id": 8,
        "max_length": 20, "suppress_tokens": [6], "begin_suppress_tokens": [],
    });
    if multilingual {
        rules["lang_to_id"] = json!({ "<|de|>": 0, "<|fr|>": 2 });
        rules["task_to_id"] = json!({ "transcribe": 9 });
    }
    let sizes = json!({ "num_mel_bins": 2, "vocab_size": 10 });
    let folder = folder(&[("generation_config.json", rules), ("config.json", sizes)]);
    let onnx = folder.path().join("onnx");
    fs::create_dir(&onnx).unwrap();

    let nodes = [
        "peak = ReduceMax(input_features)",
        "sign = Sign(peak)",
        "size = Abs(sign)",
        "last_hidden_state = Add(sign,size)",
    ];
    let features = value("input_features", F32, "batch,2,3000");
    let encoder = onnx::graph([features], [], nodes.map(node), "last_hidden_state");
    fs::write(onnx.join("encoder_model.onnx"), onnx::model(encoder).encode()).unwrap();

    let inputs = vec![
        value("encoder_hidden_states", F32, "batch,1,1"),
        value("use_cache_branch", BOOL, "1"),
        cache("0.decoder.key"),
        cache("0.encoder.key"),
    ];
    let branch =
        |line, constants: Vec<_>| attr::graph(onnx::graph([], constants, [node(line)], "key"));
    let nodes = vec![
        append("0.decoder.key"),
        node("present.0.encoder.key = If(use_cache_branch)")
            .attr(
                "then_branch",
                branch("key = Identity(none)", vec![weights("none", &[0, 1, 1, 1])]),
            )
            .attr("else_branch", branch("key = Reshape(encoder_hidden_states,column)", vec![])),
        sum("heard = ReduceSum(past_key_values.0.encoder.key)"),
        node("length = Size(present.0.decoder.key)"),
        node("count = Cast(length)").attr("to", attr::int(F32)),
        node("goal = Add(heard,count)"),
    ];
    let caches = "present.0.decoder.key,present.0.encoder.key";
    save_decoder(&onnx.join("decoder_model_merged.onnx"), inputs, nodes, caches);
    folder
}

/// Writes `a.wav`, with a second of sound and then silence.
fn record(folder: &TempDir, seconds: u32) {
    let length = seconds * 16_000;
    let format = b"WAVEfmt \x10\0\0\0\x01\0\x01\0\x80\x3e\0\0\x80\x3e\0\0\x01\0\x08\0data";
    let mut file =
        [b"RIFF", &(length + 36).to_le_bytes(), &format[..], &length.to_le_bytes()].concat();
    file.extend((0..length).map(|at| if at < 16_000 { (at * 7) as u8 } else { 128 }));
    fs::write(folder.path().join("a.wav"), file).unwrap();
}

/// Whether it succeeded, and what it printed to each stream.
fn run(program: &str, model: &TempDir, arguments: &str) -> (bool, String, String) {
    let mut command = Command::new(built(program));
    command.env_clear().current_dir(model).args(["--model", "."]).args(arguments.split(' '));
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.success(), out, err)
}

#[track_caller]
fn printed(program: &str, model: &TempDir, arguments: &str) -> String {
    let (is_ok, out, err) = run(program, model, arguments);
    assert!(is_ok && err.is_empty(), "{err}");
    out
}

#[track_caller]
fn assert_fails(program: &str, model: &TempDir, arguments: &str, words: &str) {
    let (is_ok, _, err) = run(program, model, arguments);
    assert!(!is_ok && err.contains(words), "{err}");
}

#[test]
fn a_decoder_generates_until_a_stop_token_with_or_without_a_cache() {
    for model in [adder(true), adder(false)] {
        assert_eq!(printed("generate", &model, "1 --raw --ids"), "1 2 4\n[1, 2, 4, 8]\n");
        assert_eq!(printed("generate", &model, "2 --ids"), "3 6\n[3, 6, 9]\n");
    }
}

#[test]
fn a_text_that_never_ends_meets_the_limit_or_the_deadline() {
    let model = adder(true);
    let (is_ok, out, err) = run("generate", &model, "0 --raw --max-tokens 3");
    assert!(is_ok && out == "0 0 0\n" && err.contains("Stopped after 3 tokens"), "{out}{err}");
    assert_fails("generate", &model, "0 --raw --max-tokens 4000000000 --timeout 0.1", "deadline");
}

#[test]
fn the_seed_chooses_the_draws() {
    let model = adder(true);
    let draw = |seed| run("generate", &model, &format!("0 --ids --temperature 9 --seed {seed}"));
    assert_eq!(draw(0), draw(0));
    assert!((1..5).any(|seed| draw(seed) != draw(0)));
}

#[test]
fn mistakes_are_named() {
    let model = adder(true);
    assert_fails("generate", &model, " --raw", "the prompt has no tokens");
    assert_fails("generate", &model, "1 --decoder small.onnx", "onnx/small.onnx");
    let model = whisper(false);
    assert_fails("transcribe", &model, "a.wav", "cannot read a.wav");
    assert_fails("transcribe", &model, "config.json", "cannot decode the WAV file");
    assert_fails("transcribe", &model, "config.json --language de", "knows only English");
}

#[test]
fn every_window_is_transcribed_with_its_own_encoder_cache() {
    let model = whisper(false);
    record(&model, 31);
    assert_eq!(printed("transcribe", &model, "a.wav"), "4 5 5\n2 3 4 5 5\n");
}

#[test]
fn a_language_is_detected_unless_it_is_given() {
    let model = whisper(true);
    record(&model, 1);
    assert_eq!(printed("transcribe", &model, "a.wav"), "0 5\n");
    assert_eq!(printed("transcribe", &model, "a.wav --language fr"), "2 5\n");
    assert_fails("transcribe", &model, "a.wav --language xx", "no language with the code `xx`");
}
