//! Loading libraries, with a plugin written in C.

use std::fs;
use std::path::{Path, PathBuf};

use opweave::{Config, Engine, ErrorKind};
use opweave_tests::{everywhere, load, plugin, threaded};
use tempfile::tempdir;

use crate::{run, single, unary};

fn compile(folder: &Path, name: &str, flags: &[&str]) -> PathBuf {
    opweave_tests::compile("plain", folder.join(format!("{name}.so")), flags)
}

fn has_domain(engine: &Engine, domain: &str) -> bool {
    engine.operators().iter().any(|operator| operator.domain == domain)
}

#[test]
fn a_c_plugin_calls_built_ins_on_views_and_into_its_own_buffer() {
    everywhere(|engine| {
        let folder = tempdir().unwrap();
        load(engine, &compile(folder.path(), "plain", &[])).unwrap();
        let negated = run(engine, single("plain.NegateHalves", |node| node), &[1.0, 2.0, 3.0, 4.0]);
        assert_eq!(negated.unwrap(), [-1.0, -2.0, -3.0, -4.0]);
        let error = run(engine, single("plain.BadString", |node| node), &[]).unwrap_err();
        assert!(error.message().starts_with("string offsets must"), "{error}");
    });
}

#[test]
fn a_later_minor_version_loads_unless_it_needs_something_unknown() {
    threaded(|engine| {
        let folder = tempdir().unwrap();
        for (name, flags, version) in [
            ("more", &["-DFUTURE", "-DNEEDS_MORE"][..], "1.7"),
            ("major", &["-DOTHER_MAJOR"], "2.1"),
        ] {
            let error = load(engine, &compile(folder.path(), name, flags)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(
                [version, "1.1"]
                    .iter()
                    .all(|version| error.message().contains(&format!("version {version}")))
            );
            assert!(!has_domain(engine, "plain"), "it registers all or nothing");
        }
        load(engine, &compile(folder.path(), "future", &["-DFUTURE"])).unwrap();
        assert_eq!(
            run(engine, single("plain.NegateHalves", |node| node), &[1.0, 2.0]).unwrap(),
            [-1.0, -2.0]
        );
    });
}

#[test]
fn a_broken_file_is_refused_with_its_name_and_the_cause() {
    threaded(|engine| {
        let folder = tempdir().unwrap();
        let whole = fs::read(compile(folder.path(), "whole", &[])).unwrap();
        let write = |name: &str, bytes: &[u8]| {
            fs::write(folder.path().join(name), bytes).unwrap();
            folder.path().join(name)
        };
        let mut cases = vec![
            (folder.path().join("absent.so"), "No such file"),
            (folder.path().into(), "not a file"),
            (write("text.so", b"hello"), "not a shared library"),
            (
                compile(folder.path(), "other", &["-Dopweave_plugin_init=other"]),
                "does not export opweave_plugin_init",
            ),
            (compile(folder.path(), "unresolved", &["-DUNRESOLVED"]), "absent_function"),
        ];
        cases.extend(
            (4..whole.len())
                .step_by(997)
                .map(|len| (write(&format!("cut{len}.so"), &whole[..len]), "truncated")),
        );
        for (path, cause) in cases {
            let message = load(engine, &path).unwrap_err().to_string();
            assert!(
                message.contains(path.to_str().unwrap()) && message.contains(cause),
                "{message}"
            );
        }
    });
}

#[test]
fn the_same_content_is_one_plugin_and_other_content_must_not_clash() {
    threaded(|engine| {
        let (folder, before) = (tempdir().unwrap(), engine.operators().len());
        fs::copy(plugin("probe"), folder.path().join("copy.so")).unwrap();
        load(engine, &folder.path().join("copy.so")).unwrap();
        let forward =
            |_: &opweave_plugin::Node| Ok(|call: &opweave_plugin::Call| call.forward(0, 0));
        let clash = engine.register("rival", |plugin| {
            plugin.add(unary("Fine").cpu(forward))?;
            plugin.add(opweave_plugin::Operator::new("probe", "Sleep").cpu(forward))
        });
        let expected =
            "plugin `rival`: its operator `probe.Sleep` is already provided by plugin `probe`";
        assert_eq!((clash.unwrap_err().message(), engine.operators().len()), (expected, before));
    });
}

#[test]
fn a_plugins_operator_takes_precedence_over_a_built_in_one_for_its_opsets() {
    threaded(|engine| {
        let ports = ["X", "Y"].map(opweave_plugin::Port::new);
        let own = opweave_plugin::Operator::new("", "Softsign").opsets(..=20);
        crate::register_fn(engine, own.input(ports[0].clone()).output(ports[1].clone()), |call| {
            call.forward(0, 0)
        });
        let result =
            |opset| crate::run(engine, crate::single("Softsign", |node| node.opset(opset)), &[1.0]);
        assert_eq!([20, 21].map(|opset| result(opset).unwrap()), [[1.0], [0.5]]);
    });
}

#[test]
fn a_file_that_changed_is_never_answered_with_its_old_code() {
    let (folder, engine) = (tempdir().unwrap(), || Engine::new(Config::default()).unwrap());
    let path = compile(folder.path(), "plain", &[]);
    load(&engine(), &path).unwrap();
    fs::rename(compile(folder.path(), "new", &["-DFUTURE"]), &path).unwrap();
    assert!(load(&engine(), &path).unwrap_err().message().contains("has changed since"));
}

#[test]
fn options_reach_the_plugin_and_unknown_ones_are_refused() {
    threaded(|engine| {
        let folder = tempdir().unwrap();
        let path = compile(folder.path(), "plain", &[]);
        // SAFETY: the fixture keeps the rules of the ABI.
        let load = |options| unsafe { engine.load_plugin_with(&path, options) }.unwrap_err();
        assert!(load(&[("refuse", "not today")]).message().ends_with(": not today"));
        assert!(
            load(&[("refuze", "")])
                .message()
                .ends_with("it has no option `refuze`; it has `refuse`")
        );
    });
}
