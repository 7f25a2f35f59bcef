//! An operator's connection to its authority, which carries one command.

use futures_core::future::BoxFuture;
use sealbus_net::noise::{self, DialError, Pipe};
use sealbus_net::socket::{self, HANDSHAKE_TIMEOUT};
use sealbus_proto::wire::management::{RequestRefusal, ToAuthority};

use crate::Agent;

impl Agent {
    /// Opens a second management link, and asks to give a command on it.
    pub fn open_request(&self) -> BoxFuture<'_, Result<Result<Pipe, RequestRefusal>, DialError>> {
        Box::pin(async {
            let (mut reader, mut writer) = self.dial_authority().await?;
            writer.send(&ToAuthority::Request).await?;
            let answer: Result<(), RequestRefusal> = socket::within(HANDSHAKE_TIMEOUT, reader.read(1 << 10)).await?;
            Ok(answer.map(|()| noise::pipe(reader, writer)))
        })
    }
}
