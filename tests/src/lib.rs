//! What the cross-crate tests share: built plugins, the command, and engines in every mode.

pub mod counting;
pub mod models;
pub mod onnx;
pub mod trace;

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Once, OnceLock, mpsc};
use std::time::Duration;
use std::{env, thread};

use opweave::{Config, Device, Engine, EngineType, Isolation};

/// Where `tests/gpu/pack` puts tests and plugins, for a machine without compilers.
const PREBUILT: &str = "tests/gpu/prebuilt";

/// The workspace from whose [`PREBUILT`] folder this program runs, if it does.
fn root_of_prebuilt() -> Option<&'static Path> {
    static PROGRAM: OnceLock<Option<PathBuf>> = OnceLock::new();
    let folder = PROGRAM.get_or_init(|| env::current_exe().ok()).as_ref()?.parent()?;
    folder.ancestors().find(|root| root.join(PREBUILT) == folder)
}

/// Whether `tests/gpu` runs this program, perhaps on a real GPU.
pub fn is_prebuilt() -> bool {
    root_of_prebuilt().is_some()
}

/// The default settings, but for `OPWEAVE_SIMD`, by which `tests/levels` chooses the kernels.
pub fn config() -> Config {
    let mut config = Config::default();
    config.simd = env::var("OPWEAVE_SIMD").unwrap_or(config.simd);
    config
}

/// The root of the workspace.
pub fn root() -> &'static Path {
    let when_built = Path::new(env!("CARGO_MANIFEST_DIR")).parent();
    root_of_prebuilt().or(when_built).expect("the package is in a workspace")
}

/// Cargo, without the variables that it gave this test. Build scripts watch some of them, and would
/// run again.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|it| name.starts_with(it)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// A file that building the workspace gives, such as `opweave` or `libopweave_probe.so`.
pub fn built(name: &str) -> PathBuf {
    if let Some(root) = root_of_prebuilt() {
        let file = root.join(PREBUILT).join(name);
        assert!(file.exists(), "tests/gpu/pack does not pack {name}");
        return file;
    }
    static FILES: OnceLock<Vec<PathBuf>> = OnceLock::new();
    let files = FILES.get_or_init(|| {
        // All default members with their examples, so that features resolve as they did for `cargo test`.
        let cargo = cargo()
            .args(["build", "--quiet", "--lib", "--bins", "--examples"])
            .arg("--message-format=json-render-diagnostics")
            .current_dir(root())
            .stderr(Stdio::inherit())
            .output()
            .expect("cargo runs");
        assert!(cargo.status.success(), "the workspace does not build");
        let messages =
            serde_json::Deserializer::from_slice(&cargo.stdout).into_iter::<serde_json::Value>();
        let files = messages.flatten().flat_map(|message| message["filenames"].as_array().cloned());
        files.flatten().filter_map(|file| file.as_str().map(PathBuf::from)).collect()
    });
    files.iter().find(|file| file.ends_with(name)).expect("the file is built").clone()
}

/// The first GPU. It is the simulator's, except in the programs that `tests/gpu` runs.
pub fn gpu() -> Device {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        let library = match root_of_prebuilt() {
            Some(_) => "libcuda.so.1".into(),
            None => built("libopweave_cuda_sim.so"),
        };
        let path = CString::new(library.into_os_string().into_encoded_bytes()).unwrap();
        // SAFETY: a terminated path, of a driver. The engine then finds it by its soname.
        let driver = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        assert!(!driver.is_null(), "{path:?} does not load");
    });
    Device::Cuda(0)
}

/// The library of an example plugin.
pub fn plugin(name: &str) -> PathBuf {
    built(&format!("libopweave_{name}.so"))
}

/// Compiles a C plugin of `tests/fixtures`, and returns the path of the library.
pub fn compile(fixture: &str, library: PathBuf, flags: &[&str]) -> PathBuf {
    if root_of_prebuilt().is_some() {
        assert!(flags.iter().all(|flag| flag.starts_with("-W")), "it is packed without {flags:?}");
        return built(&format!("{fixture}.so"));
    }
    let status = Command::new("cc")
        .args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"])
        .args(["-Iplugins/abi/include", &format!("tests/fixtures/{fixture}.c"), "-o"])
        .arg(&library)
        .args(flags)
        .current_dir(root())
        .status();
    assert!(status.expect("cc runs").success());
    library
}

/// Loads a plugin that this workspace has built.
pub fn load(engine: &Engine, library: &Path) -> opweave::Result<()> {
    // SAFETY: our own plugins keep the rules of the ABI, and nothing overwrites them in place.
    unsafe { engine.load_plugin(library) }
}

/// Runs a test on an engine with the probe plugin, and fails if it has not ended within a minute.
pub fn with(configure: impl FnOnce(&mut Config), test: impl FnOnce(&Engine) + Send + 'static) {
    let (mut config, probe) = (Config::default(), plugin("probe"));
    config.cpu_threads = 2;
    configure(&mut config);
    let (running, ended) = mpsc::channel::<()>();
    // As much stack as a main thread has, since naive mode nests on the caller's.
    let test = thread::Builder::new().stack_size(8 << 20).spawn(move || {
        let (_running, engine) = (running, Engine::new(config).unwrap());
        load(&engine, &probe).unwrap();
        test(&engine);
    });
    let timeout = ended.recv_timeout(Duration::from_secs(60));
    assert_eq!(timeout, Err(mpsc::RecvTimeoutError::Disconnected), "the test hangs");
    test.unwrap().join().unwrap();
}

/// Runs a test with the default settings.
pub fn threaded(test: fn(&Engine)) {
    with(|_| (), test);
}

/// Has every plugin library run in a worker process.
pub fn isolate(config: &mut Config) {
    config.custom_op_isolation = Isolation::Process;
    config.custom_op_worker = Some(built("opweave"));
}

/// Runs a test with the default settings, and with its plugin libraries isolated.
pub fn here_and_isolated(test: fn(&Engine)) {
    threaded(test);
    with(isolate, test);
}

/// Runs a test in naive mode, with the custom-op pool capped at 1 and at 16, and isolated at 1.
pub fn everywhere(test: fn(&Engine)) {
    with(|config| config.engine_type = EngineType::Naive, test);
    with(|config| config.custom_op_threads = 1, test);
    threaded(test);
    with(
        |config| {
            config.custom_op_threads = 1;
            isolate(config);
        },
        test,
    );
}

/// Compiles the Rust in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/plugins.md")]
#[doc = include_str!("../../docs/isolation.md")]
#[doc = include_str!("../../docs/rust.md")]
#[doc = include_str!("../../docs/scheduler.md")]
#[doc = include_str!("../../docs/predictors.md")]
#[doc = include_str!("../../docs/control-flow.md")]
struct Manual;
