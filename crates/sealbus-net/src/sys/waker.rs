//! A waker that another language's event loop can wait on.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Wake;

use parking_lot::Mutex;

/// The number by which `poll(2)` and its like know a socket.
pub type Descriptor = RawFd;

/// A waker with a descriptor that is readable from a wake-up until the next [`PollableWaker::reset`].
///
/// The sockets behind the descriptor are made on first use, since most futures are ready at once and never need them.
#[derive(Default)]
pub struct PollableWaker(Mutex<WakerState>);

/// The state of a [`PollableWaker`]. While it is woken, its sockets hold exactly one byte.
#[derive(Default)]
struct WakerState {
    is_woken: bool,
    /// The reading end and the writing end.
    sockets: Option<(UnixStream, UnixStream)>,
}

impl PollableWaker {
    /// The descriptor to wait on. It is valid until [`PollableWaker::close`].
    pub fn descriptor(&self) -> io::Result<Descriptor> {
        let mut state = self.0.lock();
        if let Some((reader, _)) = &state.sockets {
            return Ok(reader.as_raw_fd());
        }
        let (reader, mut writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        if state.is_woken {
            writer.write_all(&[0])?;
        }
        Ok(state.sockets.insert((reader, writer)).0.as_raw_fd())
    }

    /// Clears any wake-up. Call this before each poll of the future.
    pub fn reset(&self) {
        let mut state = self.0.lock();
        if let (true, Some((reader, _))) = (std::mem::take(&mut state.is_woken), &mut state.sockets) {
            let _ = reader.read(&mut [0]);
        }
    }

    /// Closes the descriptor without waiting for the last clone of the waker, which may outlive its future by far.
    pub fn close(&self) {
        self.0.lock().sockets = None;
    }
}

impl Wake for PollableWaker {
    fn wake(self: Arc<Self>) {
        let mut state = self.0.lock();
        if let (false, Some((_, writer))) = (std::mem::replace(&mut state.is_woken, true), &mut state.sockets) {
            let _ = writer.write(&[0]);
        }
    }
}
