//! Messages over the socket between a host and its worker. Each is two lengths, the message, and the
//! elements of its tensors.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::wire;
use crate::base::Result;

const HEAD: usize = 16;

/// One thread at a time.
pub(super) fn send(
    socket: &UnixStream,
    message: &[u8],
    elements: &[u8],
    file: Option<&File>,
) -> io::Result<()> {
    let head = [message, elements].map(|part| (part.len() as u64).to_le_bytes());
    let mut parts = [head.as_flattened(), message, elements].map(IoSlice::new);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let file = file.map(AsFd::as_fd);
    let (mut rest, mut files) = (&mut parts[..], SendAncillaryBuffer::new(&mut space));
    if file.is_some() {
        files.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    while !rest.is_empty() {
        // A C program may not have turned SIGPIPE off.
        let send = || rustix::net::sendmsg(socket, rest, &mut files, SendFlags::NOSIGNAL);
        let sent = retry_on_intr(send)?;
        IoSlice::advance_slices(&mut rest, sent);
        files.clear();
    }
    Ok(())
}

pub(super) struct Packet {
    pub(super) message: Vec<u8>,
    pub(super) elements: Vec<u8>,
    pub(super) file: Option<File>,
}

/// Returns `None` once the other side has gone. Memory is taken only for bytes that do arrive.
pub(super) fn receive(mut socket: &UnixStream) -> Result<Option<Packet>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut head, mut files) = ([0; HEAD], RecvAncillaryBuffer::new(&mut space));
    let first = retry_on_intr(|| {
        let parts = &mut [IoSliceMut::new(&mut head)];
        rustix::net::recvmsg(socket, parts, &mut files, RecvFlags::CMSG_CLOEXEC)
    });
    if !first.is_ok_and(|first| socket.read_exact(&mut head[first.bytes..]).is_ok()) {
        return Ok(None);
    }
    let file = files.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
        _ => None,
    });
    let lengths = [0, 1].map(|at| u64::from_le_bytes(head.as_chunks().0[at]) as usize);
    wire::check_length(lengths[0]).map_err(|_| wire::garbled())?;
    let [message, elements] = lengths.map(|len| {
        let mut bytes = Vec::new();
        (socket.take(len as u64).read_to_end(&mut bytes).ok()? == len).then_some(bytes)
    });
    Ok(message.zip(elements).map(|(message, elements)| Packet { message, elements, file }))
}
