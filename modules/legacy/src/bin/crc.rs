//! CRC-16/IBM-3740, the check that IEEE C37.118 frames carry.

#![no_main]

use crc::{CRC_16_IBM_3740, Crc};
use sealbus_module::{Chunk, Error, Parameters, Transform};

static CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_IBM_3740);

struct Check;

impl Transform for Check {
    fn new(_: Parameters<'_>, _: &[u8]) -> Result<Self, Error> {
        Ok(Self)
    }

    fn forward(&self, _: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        data.extend(CRC.checksum(data).to_be_bytes());
        Ok(())
    }

    fn reverse(&self, _: Chunk<'_>, data: &mut Vec<u8>) -> Result<(), Error> {
        let check = legacy::take_last(2, data)?;
        if check == CRC.checksum(data).to_be_bytes() { Ok(()) } else { Err(Error::Reject) }
    }
}

sealbus_module::export!(transform: Check);
