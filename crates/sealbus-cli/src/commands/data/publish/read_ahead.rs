//! Reading ahead of publishing, on a thread of its own, which may be left waiting on a pipe when the command ends.

use std::io::{self, Read};
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_model::event::sealed_size;
use tokio::sync::mpsc;

use crate::commands::shared::input::{InputItem, InputSource};
use crate::failure::Failure;

/// A group is handed over at either limit, and whenever reading more might have to wait.
const GROUP_ITEMS: usize = 1024;
const GROUP_BYTES: usize = 256 << 10;
const WAITING_GROUPS: usize = 8;

/// The records that the reading thread hands over at once, or the failure that ended it.
pub(super) type ItemGroup = Result<Vec<InputItem>, Failure>;

/// Starts the thread that reads `source`. With `is_paced`, each group is one item, so that the publisher can do other
/// things between any two.
pub(super) fn read(mut source: InputSource, is_paced: bool) -> mpsc::Receiver<ItemGroup> {
    let (sender, receiver) = mpsc::channel(WAITING_GROUPS);
    let pending = Arc::new(Mutex::new(PendingGroup { items: Vec::new(), bytes: 0, sender }));
    source.bytes = Box::new(FlushingReader { input: source.bytes, pending: pending.clone() });
    std::thread::spawn(move || {
        let limit = if is_paced { 1 } else { GROUP_ITEMS };
        let outcome =
            source.into_events().and_then(|mut events| events.try_for_each(|item| pending.lock().add(item?, limit)));
        let mut pending = pending.lock();
        if let (Ok(()), Err(failure)) = (pending.hand_over(), outcome) {
            let _ = pending.sender.blocking_send(Err(failure));
        }
    });
    receiver
}

/// The records that have been read and not yet handed over.
struct PendingGroup {
    items: Vec<InputItem>,
    bytes: usize,
    sender: mpsc::Sender<ItemGroup>,
}

impl PendingGroup {
    fn add(&mut self, item: InputItem, limit: usize) -> Result<(), Failure> {
        self.bytes += match &item {
            InputItem::Event { event, .. } => sealed_size(event),
            InputItem::Bad(bad, _) => bad.text.len(),
            InputItem::Damaged(_) => 0,
        };
        self.items.push(item);
        if self.items.len() >= limit || self.bytes >= GROUP_BYTES {
            self.hand_over()?;
        }
        Ok(())
    }

    /// Sends the records to the publisher. It fails once the publisher has stopped receiving.
    fn hand_over(&mut self) -> io::Result<()> {
        if self.items.is_empty() {
            return Ok(());
        }
        let room = Vec::with_capacity(self.items.len());
        self.bytes = 0;
        let group = Ok(std::mem::replace(&mut self.items, room));
        self.sender.blocking_send(group).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// A reader that hands over the pending records before each read, since the read may block.
struct FlushingReader {
    input: Box<dyn Read + Send>,
    pending: Arc<Mutex<PendingGroup>>,
}

impl Read for FlushingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.pending.lock().hand_over()?;
        self.input.read(buffer)
    }
}
