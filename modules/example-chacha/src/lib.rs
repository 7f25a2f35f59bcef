use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit};
use sealbus_module::{Chunk, Error, Parameters, Transform};

struct ChaCha(ChaCha20Poly1305);

impl Transform for ChaCha {
    fn new(_: Parameters<'_>, key: &[u8]) -> Result<Self, Error> {
        ChaCha20Poly1305::new_from_slice(key).map(Self).map_err(|_| Error::BadRequest)
    }

    fn forward(&self, chunk: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        let nonce = chunk.nonce.try_into().map_err(|_| Error::BadRequest)?;
        self.0.encrypt_in_place(nonce, chunk.context, data).map_err(|_| Error::BadRequest)
    }

    fn reverse(&self, chunk: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        let nonce = chunk.nonce.try_into().map_err(|_| Error::BadRequest)?;
        self.0.decrypt_in_place(nonce, chunk.context, data).map_err(|_| Error::Reject)
    }
}

sealbus_module::export!(transform: ChaCha);
