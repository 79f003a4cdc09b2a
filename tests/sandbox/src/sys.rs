//! The few system calls that have no safe wrapper. All of the sandbox's unsafe code is here.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{ForkResult, Pid};

static INTERRUPTS: AtomicU32 = AtomicU32::new(0);

/// The path given to `execve`. Unlike `argv[0]` it has a directory after a `PATH` search, and
/// unlike `/proc/self/exe` it is the link, not its target.
pub fn executed_path() -> PathBuf {
    // SAFETY: AT_EXECFN is null or a NUL-terminated string that lives as long as the process.
    unsafe {
        let path = libc::getauxval(libc::AT_EXECFN) as *const libc::c_char;
        if path.is_null() {
            return PathBuf::new();
        }
        OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).into()
    }
}

/// Returns the child's pid in the parent and `None` in the child. Call before starting threads.
pub fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: the stand-ins have one thread when they fork.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Makes the command a session leader, out of reach of the caller's terminal.
pub fn detach(command: &mut Command) -> &mut Command {
    // SAFETY: setsid is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) }
}

fn handle(signal: Signal, handler: SigHandler) -> nix::Result<()> {
    // SAFETY: the handlers in this file touch only an atomic.
    unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::empty(), SigSet::empty())) }
        .map(drop)
}

/// From now on, termination signals are counted and break blocking calls.
pub fn catch_interrupts() -> nix::Result<()> {
    extern "C" fn count(_: libc::c_int) {
        INTERRUPTS.fetch_add(1, Ordering::Relaxed);
    }
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT]
        .into_iter()
        .try_for_each(|signal| handle(signal, SigHandler::Handler(count)))
}

/// How many termination signals arrived since the last call.
pub fn take_interrupts() -> u32 {
    INTERRUPTS.swap(0, Ordering::Relaxed)
}

/// Undoes Rust's ignoring of SIGPIPE.
pub fn die_on_broken_pipe() -> nix::Result<()> {
    handle(Signal::SIGPIPE, SigHandler::SigDfl)
}

/// Runs `body` while a timer breaks its blocking calls every 20 ms.
pub fn with_ticks<T>(body: impl FnOnce() -> T) -> nix::Result<T> {
    extern "C" fn wake(_: libc::c_int) {}
    let tick_every = |tv_usec| {
        let period = libc::timeval { tv_sec: 0, tv_usec };
        let timer = libc::itimerval { it_interval: period, it_value: period };
        // SAFETY: `timer` is valid for the call, and the old value may be null.
        unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) };
    };
    handle(Signal::SIGALRM, SigHandler::Handler(wake))?;
    tick_every(20_000);
    let result = body();
    tick_every(0);
    Ok(result)
}

/// Changes what `/proc/self/cmdline` shows. `area` is where the kernel put this process's
/// arguments and environment, which the title overwrites.
pub fn set_title(title: &str, area: std::ops::Range<usize>) {
    // SAFETY: there is one thread, and setting each variable again moves it out of `area`, which
    // is writable stack memory that nothing reads after start-up.
    unsafe {
        for (name, value) in std::env::vars_os() {
            std::env::set_var(name, value);
        }
        let start = std::ptr::with_exposed_provenance_mut::<u8>(area.start);
        start.write_bytes(0, area.len());
        start.copy_from(title.as_ptr(), title.len().min(area.len().saturating_sub(1)));
    }
}

/// A control message that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: RawFd,
}

/// Calls `transfer` with a message of one byte and one descriptor, and returns the descriptor that
/// the message then holds.
fn with_rights(
    descriptor: RawFd,
    transfer: impl FnOnce(&mut libc::msghdr) -> isize,
) -> Option<RawFd> {
    // SAFETY: both are plain C structures, valid when zeroed.
    let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
    rights.header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<RawFd>()) as _;
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.descriptor = descriptor;
    let mut byte = 0u8;
    let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>() as _;
    (transfer(&mut message) == 1 && rights.descriptor >= 0).then_some(rights.descriptor)
}

pub fn send_descriptor(peer: &UnixStream, descriptor: BorrowedFd) {
    // SAFETY: the message's buffers outlive the call.
    with_rights(descriptor.as_raw_fd(), |message| unsafe {
        libc::sendmsg(peer.as_raw_fd(), message, libc::MSG_NOSIGNAL)
    });
}

/// `None` once the peer has sent all it has.
pub fn receive_descriptor(peer: &UnixStream) -> Option<OwnedFd> {
    // SAFETY: the message's buffers outlive the call.
    let received = with_rights(-1, |message| unsafe {
        libc::recvmsg(peer.as_raw_fd(), message, libc::MSG_CMSG_CLOEXEC)
    })?;
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(received) })
}
