//! What stands in for `mqtt/` when the `mqtt` feature is off. Every attempt to connect fails.

use std::io;
use std::sync::Arc;

use sealbus_proto::wire::carrier::CarrierAccess;

use crate::inbox::{Inbox, PubSubClient};

pub(crate) async fn open_client(_: &CarrierAccess, _: Arc<Inbox>) -> io::Result<Box<dyn PubSubClient>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this program was built without the `mqtt` feature"))
}
