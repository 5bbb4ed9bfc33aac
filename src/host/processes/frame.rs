//! Sends a JSON message together with open files over a Unix socket. Both calls block.
//!
//! A frame has the message's length and the number of files, then one byte for each batch of files, then the message.
//! The receiver reads no byte beyond the frame, so that lines can follow on the same socket.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Linux passes at most 253 at once.
const FILES_IN_A_BATCH: usize = 128;
const BATCH_BYTES: usize = rustix::cmsg_space!(ScmRights(FILES_IN_A_BATCH));

pub fn send(mut link: &UnixStream, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let text = serde_json::to_vec(message)?;
    let number = |count: usize| u32::try_from(count).map(u32::to_le_bytes).map_err(io::Error::other);
    link.write_all([number(text.len())?, number(files.len())?].as_flattened())?;
    for batch in files.chunks(FILES_IN_A_BATCH) {
        let mut space = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(batch));
        retry_on_intr(|| sendmsg(link, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))?;
    }
    link.write_all(&text)
}

pub fn receive<M: DeserializeOwned>(mut link: &UnixStream) -> io::Result<(M, Vec<OwnedFd>)> {
    let (mut head, mut files, mut text) = ([[0; 4]; 2], Vec::new(), Vec::new());
    link.read_exact(head.as_flattened_mut())?;
    let [length, count] = head.map(u32::from_le_bytes);
    while files.len() < count as usize {
        let (mut space, before) = ([MaybeUninit::uninit(); BATCH_BYTES], files.len());
        let mut control = RecvAncillaryBuffer::new(&mut space);
        retry_on_intr(|| recvmsg(link, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC))?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(batch) = message {
                files.extend(batch);
            }
        }
        if files.len() == before {
            return Err(io::Error::other("a message came without its files"));
        }
    }
    link.take(length.into()).read_to_end(&mut text)?;
    Ok((serde_json::from_slice(&text)?, files))
}
