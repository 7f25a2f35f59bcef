//! The bytes that cross the sandbox's edge. Only [`crate::export!`] uses this.

use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;

use crate::{Authenticator, Chunk, Error, Event, Filter, KeyGenerator, Parameters, Transform};

pub const VERSION: u32 = 1;

const GENERATE_KEY: u32 = 0;
const FORWARD: u32 = 1;
const REVERSE: u32 = 2;
const SIGN: u32 = 3;
const VERIFY: u32 = 4;
const FILTER: u32 = 5;

thread_local!(static MEMORY: RefCell<Memory> = RefCell::default());

#[derive(Default)]
struct Memory {
    arena: Vec<u8>,
    reply: Reply,
    keyed: Option<Keyed>,
}

#[derive(Default)]
struct Reply {
    state: Vec<u8>,
    data: Vec<u8>,
    extra: Vec<u8>,
}

struct Keyed {
    parameters: Vec<u8>,
    key: Vec<u8>,
    value: Box<dyn Any>,
}

struct Request<'a> {
    parameters: &'a [u8],
    key: &'a [u8],
    nonce: &'a [u8],
    random: &'a [u8],
    context: &'a [u8],
    state: &'a [u8],
    data: &'a [u8],
    extra: &'a [u8],
}

pub struct Call<'a> {
    operation: u32,
    request: Request<'a>,
    reply: &'a mut Reply,
    keyed: &'a mut Option<Keyed>,
}

/// The verdict, or `None` from a role that does not serve the operation.
type Outcome = Option<Result<bool, Error>>;

pub fn arena(length: usize) -> usize {
    MEMORY.with_borrow_mut(|memory| {
        memory.arena = Vec::new();
        memory.arena = vec![0; length];
        memory.arena.as_mut_ptr().expose_provenance()
    })
}

pub fn call(operation: u32, request: Range<usize>, out: Range<usize>, serve: fn(&mut Call<'_>) -> Outcome) -> i32 {
    let length = MEMORY.with_borrow_mut(|Memory { arena, reply, keyed }| {
        let base = arena.as_ptr().addr();
        let within = |range: Range<usize>| range.start.wrapping_sub(base)..range.end.wrapping_sub(base);
        let request = arena.get(within(request)).and_then(Request::decode).ok_or(Error::BadRequest)?;
        [&mut reply.state, &mut reply.data, &mut reply.extra].into_iter().for_each(Vec::clear);
        let verdict = serve(&mut Call { operation, request, reply, keyed }).ok_or(Error::BadRequest)??;
        // A length past the capacity tells the host that the reply outgrew the policy.
        Ok(reply.encode(verdict, arena.get_mut(within(out.clone())).ok_or(Error::BadRequest)?).unwrap_or(out.len() + 1))
    });
    match length {
        Ok(length) => length as i32,
        Err(Error::Reject) => -1,
        Err(Error::BadRequest) => -2,
    }
}

pub fn transform<T: Transform + 'static>(Call { operation, request, reply, keyed }: &mut Call<'_>) -> Outcome {
    matches!(*operation, FORWARD | REVERSE).then(|| {
        let module = request.keyed(keyed, T::new)?;
        let chunk = Chunk { nonce: request.nonce, random: request.random, context: request.context };
        reply.data.extend_from_slice(request.data);
        let direction = if *operation == FORWARD { T::forward } else { T::reverse };
        direction(module, chunk, &mut reply.data).map(|()| true)
    })
}

pub fn authenticator<T: Authenticator + 'static>(Call { operation, request, reply, keyed }: &mut Call<'_>) -> Outcome {
    matches!(*operation, SIGN | VERIFY).then(|| {
        if *operation == VERIFY {
            return Ok(T::verify(request.keyed(keyed, T::verifier)?, request.data, request.extra));
        }
        reply.data = T::sign(request.keyed(keyed, T::signer)?, request.random, request.data)?;
        Ok(true)
    })
}

pub fn filter<T: Filter>(Call { operation, request, reply, .. }: &mut Call<'_>) -> Outcome {
    (*operation == FILTER).then(|| {
        let time = request.context.try_into().ok().map(i64::from_be_bytes);
        reply.state.extend_from_slice(request.state);
        T::passes(request.parameters()?, Event { content: request.data, time, topic: request.extra }, &mut reply.state)
    })
}

pub fn key_generator<T: KeyGenerator>(Call { operation, request, reply, .. }: &mut Call<'_>) -> Outcome {
    (*operation == GENERATE_KEY).then(|| {
        let pair = T::generate(request.parameters()?, request.random)?;
        (reply.data, reply.extra) = (pair.sender, pair.receiver);
        Ok(true)
    })
}

impl<'a> Request<'a> {
    fn decode(mut input: &'a [u8]) -> Option<Self> {
        let mut next = || {
            let (length, rest) = input.split_first_chunk()?;
            let field;
            (field, input) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            Some(field)
        };
        Some(Self {
            parameters: next()?,
            key: next()?,
            nonce: next()?,
            random: next()?,
            context: next()?,
            state: next()?,
            data: next()?,
            extra: next()?,
        })
    }

    fn parameters(&self) -> Result<Parameters<'a>, Error> {
        str::from_utf8(self.parameters).map(Parameters).map_err(|_| Error::BadRequest)
    }

    /// What `make` made of this key and these parameters, from the last call if they were the same.
    fn keyed<'k, T: 'static>(
        &self,
        kept: &'k mut Option<Keyed>,
        make: fn(Parameters<'_>, &[u8]) -> Result<T, Error>,
    ) -> Result<&'k T, Error> {
        let is_same = |kept: &Keyed| {
            kept.value.is::<T>() && are_equal(&kept.key, self.key) && are_equal(&kept.parameters, self.parameters)
        };
        if !kept.as_ref().is_some_and(is_same) {
            let value = Box::new(make(self.parameters()?, self.key)?);
            *kept = Some(Keyed { parameters: self.parameters.into(), key: self.key.into(), value });
        }
        kept.as_ref().and_then(|kept| kept.value.downcast_ref()).ok_or(Error::BadRequest)
    }
}

impl Reply {
    fn encode(&self, verdict: bool, out: &mut [u8]) -> Option<usize> {
        *out.first_mut()? = verdict.into();
        let mut length = 1;
        for field in [&self.state, &self.data, &self.extra] {
            let (prefix, bytes) = out.get_mut(length..length + 4 + field.len())?.split_first_chunk_mut()?;
            *prefix = (field.len() as u32).to_le_bytes();
            if !field.is_empty() {
                bytes.copy_from_slice(field);
            }
            length += 4 + field.len();
        }
        Some(length)
    }
}

/// Unlike `==`, it does not stop at the first difference in a secret key.
fn are_equal(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && one.iter().zip(other).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
}
