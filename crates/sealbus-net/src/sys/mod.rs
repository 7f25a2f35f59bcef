//! All the code that depends on the operating system, which is Linux. A port to another system starts here.

mod browser;
mod limits;
mod local_socket;
mod permissions;
mod priority;
mod signals;
mod sock_diag;
mod space;
mod stdout;
mod uptime;
mod waker;

pub use browser::open_in_browser;
pub(crate) use limits::open_file_limit;
pub use limits::raise_open_file_limit;
pub use local_socket::{LocalListener, LocalStream, connect_local};
pub(crate) use permissions::{private_file, private_folder};
pub(crate) use priority::yield_to_other_threads;
pub use rustix::io::Errno;
pub use signals::StopSignals;
pub(crate) use space::{disk_space, write_back};
pub use stdout::{StdoutKind, reader_gone};
pub(crate) use uptime::uptime;
pub use waker::{Descriptor, PollableWaker};
