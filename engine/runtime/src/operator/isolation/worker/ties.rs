//! What makes a process a worker: its signals, its standard streams, and ending with its host.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use rustix::process::{Signal, set_parent_process_death_signal};

/// The parent's number, once that has proved to be a host. The process group is then the worker's own.
static PARENT: AtomicI32 = AtomicI32::new(0);

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// Returns the socket, which was standard input.
pub(super) fn take_over() -> io::Result<UnixStream> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    _ = rustix::thread::set_name(c"opweave-worker");
    // If the machine runs out of memory, this process should go first.
    _ = fs::write("/proc/self/oom_score_adj", "1000");
    // SAFETY: no handler is installed, and `stdout` is open.
    unsafe {
        // Rust's own handler would swallow a signal that a plugin raises.
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        // A terminal may stop a process of a background group that uses it.
        libc::signal(libc::SIGTTOU, libc::SIG_IGN);
        libc::signal(libc::SIGTTIN, libc::SIG_IGN);
        // So that a crash loses no line that the plugin has printed.
        libc::setvbuf(stdout, ptr::null_mut(), libc::_IOLBF, 0);
    }
    Ok(socket)
}

/// From now on, the host's end also ends the processes that the plugin starts. The signal for that
/// is `SIGCONT`, since unlike `SIGKILL` it can be handled, and unlike the rest it reaches a process
/// that is stopped.
pub(super) fn end_group_with_host() -> io::Result<()> {
    extern "C" fn on_continue(_: i32) {
        if parent() != PARENT.load(Relaxed) {
            lose_host();
        }
    }
    PARENT.store(parent(), Relaxed);
    // SAFETY: the handler makes only calls that are safe in one.
    unsafe { libc::signal(libc::SIGCONT, on_continue as extern "C" fn(i32) as usize) };
    // SAFETY: it takes no lock. A process that the plugin forks has another parent.
    unsafe { libc::pthread_atfork(None, None, Some(forget_host)) };
    Ok(set_parent_process_death_signal(Some(Signal::CONT))?)
}

unsafe extern "C" fn forget_host() {
    // SAFETY: it installs no handler.
    unsafe { libc::signal(libc::SIGCONT, libc::SIG_DFL) };
}

fn parent() -> i32 {
    rustix::process::Pid::as_raw(rustix::process::getppid())
}

pub(super) fn lose_host() -> ! {
    if PARENT.load(Relaxed) != 0 {
        _ = rustix::process::kill_current_process_group(Signal::KILL);
    }
    quit(1)
}

/// Ends the process at once, since its plugin may be stuck.
pub(super) fn quit(status: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}
