//! Tests of the listener's limits, on real sockets.

use std::future::pending;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Listener, SILENT_PER_HANDSHAKE};
use crate::OwnedTask;

const GOOD: u8 = 1;
const STALLS: u8 = 2;

/// Starts a server with two handshake slots. It echoes a first byte, and its handshakes never time out by themselves.
async fn server(first_byte_timeout: Duration) -> (OwnedTask, SocketAddr) {
    let listener = Listener::from_socket(TcpListener::bind("127.0.0.1:0").await.unwrap()).unwrap();
    let (address, listener) =
        (listener.address, Listener { handshakes: 2, first_byte_timeout: Some(first_byte_timeout), ..listener });
    let serving = listener.run(|mut stream, permit| async move {
        let first = stream.read_u8().await.unwrap();
        let _kept = (first == STALLS).then_some(permit);
        stream.write_u8(first).await.unwrap();
        pending().await
    });
    (OwnedTask::spawn(serving), address)
}

async fn served(address: SocketAddr, first: u8) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_u8(first).await.unwrap();
    assert_eq!(answer(&mut stream).await, Some(first));
    stream
}

/// Reads one byte, or returns `None` if the connection is closed. The limit only turns a hang into a failure.
async fn answer(stream: &mut TcpStream) -> Option<u8> {
    tokio::time::timeout(Duration::from_secs(60), stream.read_u8()).await.unwrap().ok()
}

#[tokio::test]
async fn the_oldest_silent_connection_makes_way() {
    let ((_task, address), mut silent) = (server(Duration::from_secs(3600)).await, Vec::new());
    for _ in 0..2 * SILENT_PER_HANDSHAKE {
        silent.push(TcpStream::connect(address).await.unwrap());
    }
    served(address, GOOD).await;
    silent[1].write_u8(GOOD).await.unwrap();
    assert_eq!([answer(&mut silent[0]).await, answer(&mut silent[1]).await], [None, Some(GOOD)]);
}

#[tokio::test]
async fn only_the_oldest_stalled_handshake_makes_way() {
    let (_task, address) = server(Duration::from_secs(3)).await;
    let (earlier, mut oldest, newer) =
        (served(address, GOOD).await, served(address, STALLS).await, served(address, STALLS).await);
    served(address, GOOD).await;
    assert_eq!(answer(&mut oldest).await, None);
    for open in [earlier, newer] {
        assert_eq!(open.try_read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    }
}
