//! Replacing a plugin in a running engine.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Barrier};

use opweave::{Config, Engine, Isolation, Predictor, Result, RunOptions, Tensors};
use opweave_tests::{compile, everywhere, load, plugin, threaded};
use tempfile::tempdir;

use crate::{register_fn, single, unary, x};

/// Writes into the file itself, which would corrupt code that was mapped from it.
fn overwrite(path: &Path, flags: &[&str]) {
    let folder = tempdir().unwrap();
    fs::write(path, fs::read(compile("versioned", folder.path().join("new.so"), flags)).unwrap())
        .unwrap();
}

fn reload(engine: &Engine, path: &Path) -> Result<()> {
    // SAFETY: the fixture keeps the rules of the ABI.
    unsafe { engine.load_replaceable_plugin(path, &[]) }
}

fn predictor(engine: &Engine, name: &str) -> Predictor {
    engine.predictor(single(&format!("versioned.{name}"), |node| node)).unwrap()
}

fn version(outputs: Result<Tensors>) -> f32 {
    outputs.unwrap()["y"].data().unwrap()[0]
}

fn files(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn old_predictors_keep_the_old_code_with_calls_in_flight_and_new_ones_get_the_new() {
    threaded(|engine| {
        let (folder, barrier) = (tempdir().unwrap(), Arc::new(Barrier::new(5)));
        let (path, gate) = (folder.path().join("plugin.so"), barrier.clone());
        register_fn(engine, unary("Gate"), move |call| {
            (0..2).for_each(|_| _ = gate.wait());
            call.forward(0, 0)
        });
        overwrite(&path, &["-DVERSION=1"]);
        reload(engine, &path).unwrap();
        let (old, relay) = (predictor(engine, "Version"), predictor(engine, "Relay"));
        let in_flight = [(); 4].map(|()| relay.run_async(x(&[]), &RunOptions::default()));
        barrier.wait();

        overwrite(&path, &["-DVERSION=2"]);
        assert_eq!(
            version(predictor(engine, "Version").run(x(&[]))),
            1.0,
            "until it is loaded again"
        );
        reload(engine, &path).unwrap();
        assert_eq!(version(predictor(engine, "Version").run(x(&[]))), 2.0);
        barrier.wait();
        assert_eq!(in_flight.map(|run| version(run.wait())), [1.0; 4], "also in nested calls");
        assert_eq!(version(old.clone().run(x(&[]))), 1.0);

        assert_eq!(files(folder.path()), 3);
        drop((old, relay));
        assert_eq!(files(folder.path()), 2, "the old copy goes with its last predictor");
    });
}

#[test]
fn a_failed_replacement_leaves_the_old_plugin_and_no_file() {
    everywhere(|engine| {
        let folder = tempdir().unwrap();
        let path = folder.path().join("plugin.so");
        let spoilers: [&dyn Fn(); 4] = [
            &|| overwrite(&path, &["-DVERSION=9", "-DBROKEN"]),
            &|| fs::write(&path, &fs::read(&path).unwrap()[..3000]).unwrap(),
            &|| fs::remove_file(&path).unwrap(),
            // Its operators clash with those of the plugin `probe`, which stay as they are.
            &|| _ = fs::copy(plugin("probe"), &path).unwrap(),
        ];
        for (spoil, number) in spoilers.iter().zip([1_u8, 2, 1, 1]) {
            overwrite(&path, &[&format!("-DVERSION={number}")]);
            reload(engine, &path).unwrap();
            spoil();
            reload(engine, &path).unwrap_err();
            assert_eq!(version(predictor(engine, "Version").run(x(&[]))), f32::from(number));
            // A worker's copy goes as soon as it has been mapped.
            let copies = usize::from(engine.config().custom_op_isolation == Isolation::None);
            assert_eq!(files(folder.path()), copies + usize::from(path.exists()));
        }
    });
}

#[test]
fn a_link_can_be_pointed_at_a_new_version_but_a_fixed_plugin_stays_fixed() {
    let (folder, engine) = (tempdir().unwrap(), Engine::new(Config::default()).unwrap());
    let link = folder.path().join("current.so");
    for number in [1_u8, 2] {
        let file = format!("{number}.so");
        overwrite(&folder.path().join(&file), &[&format!("-DVERSION={number}")]);
        _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(file, &link).unwrap();
        reload(&engine, &link).unwrap();
        assert_eq!(version(predictor(&engine, "Version").run(x(&[]))), f32::from(number));
    }
    load(&engine, &plugin("search")).unwrap();
    let refusal = reload(&engine, &plugin("search")).unwrap_err();
    assert!(refusal.message().ends_with("already loaded, and not as replaceable"), "{refusal}");
    drop(engine);
    assert_eq!(files(folder.path()), 3);
}
