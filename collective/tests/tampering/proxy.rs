//! Stands in every TCP connection to one loopback address, records it, and may do harm at one place.
//!
//! Ranks listen at ports that only they know, so this program has a `connect` of its own, which leads calls here.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    Flip {
        bit: u8,
    },
    Drop {
        bytes: usize,
    },
    Repeat {
        bytes: usize,
    },
    /// These change places with as many that follow, or with what follows at once.
    Reorder {
        bytes: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Strike {
    /// Connection number `n` has the streams `2n`, from its caller, and `2n + 1`.
    pub stream: usize,
    pub at: usize,
    pub harm: Harm,
}

struct Shared {
    address: SocketAddrV4,
    strike: Option<Strike>,
    has_struck: AtomicBool,
    /// By the caller's port.
    targets: Mutex<HashMap<u16, SocketAddrV4>>,
    streams: Mutex<Vec<Vec<u8>>>,
}

pub struct Proxy(Arc<Shared>);

static PROXIES: LazyLock<Mutex<HashMap<Ipv4Addr, Arc<Shared>>>> = LazyLock::new(Mutex::default);
thread_local!(static IS_PROXY: Cell<bool> = const { Cell::new(false) });

impl Proxy {
    pub fn start(strike: Option<Strike>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let ip = Ipv4Addr::from_bits(0x7f4d_0000 + COUNT.fetch_add(1, SeqCst));
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let address = SocketAddrV4::new(ip, listener.local_addr().unwrap().port());
        let (has_struck, targets, streams) = Default::default();
        let shared = Arc::new(Shared { address, strike, has_struck, targets, streams });
        PROXIES.lock().unwrap().insert(ip, shared.clone());
        let own = shared.clone();
        std::thread::spawn(move || own.serve(&listener));
        Self(shared)
    }

    /// Where a job must listen to be behind it.
    pub fn place(&self) -> SocketAddr {
        (*self.0.address.ip(), 0).into()
    }

    pub fn has_struck(&self) -> bool {
        self.0.has_struck.load(SeqCst)
    }

    pub fn streams(&self) -> Vec<Vec<u8>> {
        self.0.streams.lock().unwrap().clone()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        PROXIES.lock().unwrap().remove(self.0.address.ip());
        _ = TcpStream::connect(self.0.address);
    }
}

impl Shared {
    fn serve(self: Arc<Self>, listener: &TcpListener) {
        IS_PROXY.set(true);
        while let Ok((caller, from)) = listener.accept()
            && PROXIES.lock().unwrap().contains_key(self.address.ip())
        {
            let target = self.targets.lock().unwrap().remove(&from.port());
            let Some(callee) = target.and_then(|target| TcpStream::connect(target).ok()) else { continue };
            let (caller, callee, mut streams) = (Arc::new(caller), Arc::new(callee), self.streams.lock().unwrap());
            for (source, sink) in [(caller.clone(), callee.clone()), (callee, caller)] {
                let (own, stream) = (self.clone(), streams.len());
                streams.push(Vec::new());
                std::thread::spawn(move || own.pump(stream, &source, &sink));
            }
        }
    }

    fn pump(&self, stream: usize, mut source: &TcpStream, mut sink: &TcpStream) {
        _ = sink.set_nodelay(true);
        let (mut strike, mut room, mut passed) = (self.strike.filter(|it| it.stream == stream), vec![0; 1 << 16], 0);
        while let Ok(count @ 1..) = source.read(&mut room) {
            let mut bytes = room[..count].to_vec();
            if let Some(Strike { at, harm, .. }) = strike.take_if(|it| it.at < passed + count) {
                // A moment's wait lets the harm reach into what is sent next.
                std::thread::sleep(Duration::from_millis(2));
                _ = source.set_read_timeout(Some(Duration::from_micros(1)));
                bytes.extend(source.read(&mut room).map_or(&[][..], |count| &room[..count]));
                _ = source.set_read_timeout(None);
                let before = bytes.clone();
                harm.apply(&mut bytes, at - passed);
                self.has_struck.store(bytes != before, SeqCst);
            }
            passed += count;
            self.streams.lock().unwrap()[stream].extend(&bytes);
            if sink.write_all(&bytes).is_err() {
                break;
            }
        }
        _ = sink.shutdown(Shutdown::Write);
    }
}

impl Harm {
    fn apply(self, data: &mut Vec<u8>, at: usize) {
        let end = |bytes: usize| data.len().min(at + bytes);
        match self {
            Self::Flip { bit } => data[at] ^= 1 << bit,
            Self::Drop { bytes } => _ = data.drain(at..end(bytes)),
            Self::Repeat { bytes } => _ = data.splice(at..at, data[at..end(bytes)].to_vec()),
            Self::Reorder { bytes } => {
                let end = end(2 * bytes);
                data[at..end].rotate_left((end - at) / 2);
            }
        }
    }
}

/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: libc::c_int, address: *const libc::sockaddr, bytes: libc::socklen_t) -> libc::c_int {
    // SAFETY: the caller gives an open socket and an address, whose family says what it is.
    let (socket, mut own) = unsafe {
        let is_ours = i32::from((*address).sa_family) == libc::AF_INET && !IS_PROXY.get();
        (BorrowedFd::borrow_raw(fd), is_ours.then(|| address.cast::<libc::sockaddr_in>().read_unaligned()))
    };
    if let Some(own) = &mut own {
        let target = SocketAddrV4::new(u32::from_be(own.sin_addr.s_addr).into(), u16::from_be(own.sin_port));
        if let Some(proxy) = PROXIES.lock().unwrap().get(target.ip()) {
            // A rank listens at the address from which it has called.
            rustix::net::bind(socket, &SocketAddrV4::new(*target.ip(), 0)).unwrap();
            let from = SocketAddrV4::try_from(rustix::net::getsockname(socket).unwrap()).unwrap();
            proxy.targets.lock().unwrap().insert(from.port(), target);
            own.sin_port = proxy.address.port().to_be();
        }
    }
    let address = own.as_ref().map_or(address, |own| std::ptr::from_ref(own).cast());
    // SAFETY: the address is the caller's, or one of the same kind.
    unsafe { libc::syscall(libc::SYS_connect, fd, address, bytes) as libc::c_int }
}
