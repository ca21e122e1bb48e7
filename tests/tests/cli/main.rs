//! The `opweave` command, as a user calls it.

mod bench;
mod check;
mod containers;
mod data;
mod isolation;
mod jobs;
mod new;
mod profile;
mod refusals;
mod run;
mod serve;
mod show;

use std::path::Path;
use std::process::Command;

use opweave_tests::built;

/// The command for a line such as `NAME=value run x.toml`, in a folder.
fn command(folder: &Path, line: &str) -> Command {
    let mut words = line.split(' ').peekable();
    let variables =
        std::iter::from_fn(|| words.next_if(|word| word.contains('='))?.split_once('='));
    let mut command = Command::new(built("opweave"));
    command.env_clear().envs(variables).args(words).current_dir(folder);
    command
}

/// Runs a line, and returns its exit status, standard output and standard error.
fn opweave(folder: &Path, line: &str) -> (i32, String, String) {
    let output = command(folder, line).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}
