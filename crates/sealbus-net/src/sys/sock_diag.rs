//! How many bytes wait at the other end of a Unix socket, as sock_diag(7) tells. Some shells, and Node.js, connect
//! processes with such sockets in place of pipes.

use std::io::{Read, Write};

use socket2::{Domain, Socket, Type};

const AF_UNIX: u8 = 1;
const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
/// Two attributes of a socket, each as the flag that asks for it and its type in the reply.
const PEER: (u32, u16) = (0x04, 2);
const QUEUE_LENGTHS: (u32, u16) = (0x10, 4);
const REQUEST_BYTES: u32 = 40;
/// The netlink header and `unix_diag_msg`, which come before the attributes.
const REPLY_HEADER_BYTES: usize = 32;

/// The reading end of a connected Unix socket.
pub struct SocketPeer {
    kernel: Socket,
    inode: u32,
}

impl SocketPeer {
    /// Finds the peer of the socket with this inode. `None` if that is no Unix socket, or the kernel does not show its
    /// peer.
    pub(super) fn of(inode: u64) -> Option<Self> {
        let kernel = Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, Some(NETLINK_SOCK_DIAG.into())).ok()?;
        kernel.set_nonblocking(true).ok()?;
        let inode = query(&kernel, inode.try_into().ok()?, PEER)?;
        Some(Self { kernel, inode }).filter(|peer| peer.unread().is_some())
    }

    /// How many bytes the peer has yet to read, or `None` once it is closed. Closing empties its queue, so the count
    /// holds only if the peer is still open afterwards.
    pub(super) fn unread(&self) -> Option<u32> {
        let length = || query(&self.kernel, self.inode, QUEUE_LENGTHS);
        length().filter(|_| length().is_some())
    }
}

/// Asks the kernel for one attribute of a socket, and returns its first number.
fn query(mut kernel: &Socket, inode: u32, (flag, kind): (u32, u16)) -> Option<u32> {
    let (any_state, no_cookie) = ([0xff; 4], [0xff; 8]);
    let header =
        [&REQUEST_BYTES.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &NLM_F_REQUEST.to_ne_bytes(), &[0; 8]];
    let body = [&[AF_UNIX, 0, 0, 0][..], &any_state, &inode.to_ne_bytes(), &flag.to_ne_bytes(), &no_cookie];
    let mut reply = [0; 256];
    let length =
        kernel.write_all(&[header.concat(), body.concat()].concat()).and_then(|()| kernel.read(&mut reply)).ok()?;
    let is_answer = reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
    // An attribute is its length, its type and its value. The one that was asked for comes first.
    let attribute = reply.get(REPLY_HEADER_BYTES..length).filter(|_| is_answer)?.first_chunk::<8>()?;
    (attribute[2..4] == kind.to_ne_bytes()).then_some(u32::from_ne_bytes(*attribute.last_chunk()?))
}
