//! Nonblocking stream sockets, TCP and Unix alike, which a handshake may have made encrypted.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage, sockopt,
};
use socket2::{SockAddr, Type};

use super::records::{Opener, Sealer};
use crate::os::fork::Unshared;
use crate::os::{self, readable};

/// An address in Linux's abstract namespace, which needs no file and vanishes with its socket.
pub(crate) fn local_address(name: &[u8]) -> SockAddr {
    SockAddr::unix(format!("\0sirtaki-{}", blake3::hash(name))).expect("72 bytes fit a Unix socket address")
}

/// A listening or connected socket. Reads and writes that would block move 0 bytes; a closed peer is an error.
pub(crate) struct Socket(Unshared<socket2::Socket>, Option<Box<Encryption>>);

/// One thread sends and receives, and another may watch the connection.
struct Encryption {
    sealer: Mutex<Sealer>,
    opener: Mutex<Opener>,
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Socket {
    fn new(make: impl FnOnce() -> io::Result<socket2::Socket>, is_unix: bool) -> io::Result<Self> {
        let socket = Unshared::new(make)?;
        socket.set_nonblocking(true)?;
        if !is_unix {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self(socket, None))
    }

    fn for_address(address: &SockAddr) -> io::Result<Self> {
        Self::new(|| socket2::Socket::new(address.domain(), Type::STREAM, None), address.is_unix())
    }

    pub fn listen(address: &SockAddr) -> io::Result<Self> {
        let socket = Self::for_address(address)?;
        socket.0.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.0.set_only_v6(false)?;
        }
        socket.0.bind(address)?;
        socket.0.listen(libc::SOMAXCONN)?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self::new(|| Ok(self.0.accept()?.0), self.0.local_addr()?.is_unix())
    }

    /// Starts to connect. If that fails later, a read reports it.
    pub fn connect(address: &SockAddr) -> io::Result<Self> {
        let socket = Self::for_address(address)?;
        match socket.0.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        let address = self.0.local_addr()?.as_socket().ok_or(ErrorKind::InvalidInput)?;
        Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    pub fn is_connected(&self) -> bool {
        self.0.peer_addr().is_ok()
    }

    /// Whether the other end of this Unix socket belongs to the same user.
    pub fn peer_is_same_user(&self) -> bool {
        os::peer_credentials(self.as_fd().as_raw_fd()).is_some_and(|it| it.uid == rustix::process::geteuid().as_raw())
    }

    /// Has the kernel break this TCP connection if its path is dead for about `timeout`.
    pub fn keep_alive(&self, timeout: Duration) -> io::Result<()> {
        let interval = (timeout / 3).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        sockopt::set_socket_keepalive(self, true)?;
        sockopt::set_tcp_keepidle(self, interval)?;
        sockopt::set_tcp_keepintvl(self, interval)?;
        Ok(sockopt::set_tcp_keepcnt(self, 3)?)
    }

    pub(super) fn encrypt(&mut self, sealer: Sealer, opener: Opener) {
        self.1 = Some(Box::new(Encryption { sealer: sealer.into(), opener: opener.into() }));
    }

    pub fn is_encrypted(&self) -> bool {
        self.1.is_some()
    }

    /// The next call must start with the bytes that this one has not taken, of which it may have read some.
    pub fn send(&self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.1 {
            Some(encryption) => encryption.sealer.lock().send(bytes, |records| self.write(&[IoSlice::new(records)])),
            None => self.write(bytes),
        }
    }

    /// `bytes` must not be empty. Only after it has given nothing does `poll` tell when there is more.
    pub fn recv(&self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &self.1 {
            Some(encryption) => encryption.opener.lock().recv(bytes, |room| self.read(&mut [IoSliceMut::new(room)])),
            None => self.read(bytes),
        }
    }

    fn write(&self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.send_vectored_with_flags(bytes, libc::MSG_NOSIGNAL).or_else(nothing_yet)
    }

    fn read(&self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match (&*self.0).read_vectored(bytes) {
            Ok(0) => Err(closed()),
            result => result.or_else(nothing_yet),
        }
    }

    /// Whether `recv` may have something that `poll` does not know of.
    pub fn has_unread(&self) -> bool {
        self.1.as_ref().is_some_and(|encryption| encryption.opener.lock().has_unread())
    }

    /// If a part of a record has arrived, for how long no more of it has. A slow program at the other end is not the
    /// cause, as long as it is watched in the same way, since this also sends the rest of this end's records.
    pub fn cut_off_for(&self) -> Option<Duration> {
        let Encryption { sealer, opener } = self.1.as_deref()?;
        _ = sealer.lock().flush(|records| self.write(&[IoSlice::new(records)]));
        let (opener, mut waker) = (opener.lock(), [readable(self)]);
        let starved = opener.starved_for()?;
        os::poll(&mut waker, Some(Duration::ZERO));
        waker[0].revents().is_empty().then_some(starved)
    }

    /// Sends a short message on a socket whose buffer is known to be empty.
    pub fn send_whole(&self, bytes: &[u8]) -> io::Result<()> {
        if self.send(&[IoSlice::new(bytes)])? == bytes.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    pub fn close_sending(&self) {
        // Fails only if the connection is gone already.
        _ = self.0.shutdown(std::net::Shutdown::Write);
    }

    /// Passes a descriptor over this Unix socket. False if there is no room yet.
    pub fn send_fd(&self, fd: BorrowedFd<'_>) -> io::Result<bool> {
        let (fds, mut space) = ([fd], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let sent = net::sendmsg(self, &[IoSlice::new(&[0])], &mut control, net::SendFlags::NOSIGNAL);
        Ok(sent.map_err(io::Error::from).or_else(nothing_yet)? == 1)
    }

    pub fn recv_fd(&self) -> io::Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match net::recvmsg(self, &mut [IoSliceMut::new(&mut [0])], &mut control, net::RecvFlags::CMSG_CLOEXEC) {
            Ok(message) if message.bytes == 0 => Err(closed()),
            Ok(_) => match control.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut fds)) => Ok(fds.next()),
                _ => Err(rustix::io::Errno::MFILE.into()),
            },
            Err(error) => nothing_yet(error.into()).map(|_| None),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn nothing_yet(error: io::Error) -> io::Result<usize> {
    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) { Ok(0) } else { Err(error) }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")
}
