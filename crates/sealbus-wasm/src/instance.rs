//! One running copy of a module's code, and the bytes that cross into it.

use std::sync::LazyLock;

use sealbus_crypto::module::{Misbehaviour, Package};
use wasmtime::{Config, Engine, Memory, Module, ResourceLimiter, Store, Trap, TypedFunc};

use crate::Defect;
use crate::policy::{ABI_VERSION, Limits};
use crate::reply::{Reply, decode};

const STACK_BYTES: usize = 256 << 10;
const MAX_TABLE_ELEMENTS: usize = 10_000;
/// The verdict, and the lengths of three fields.
const REPLY_FRAMING: usize = 13;
const REJECT: i32 = -1;
const BAD_REQUEST: i32 = -2;
/// What growing the arena may cost for each byte, on top of a call's own fuel.
const ARENA_FUEL_PER_BYTE: u64 = 16;

static ENGINE: LazyLock<Result<Engine, String>> = LazyLock::new(|| {
    let mut config = Config::new();
    config.consume_fuel(true).max_wasm_stack(STACK_BYTES).wasm_backtrace_max_frames(None);
    // Both ends of a stream must compute the same bytes, on any processor.
    config.cranelift_nan_canonicalization(true).wasm_relaxed_simd(false);
    config.wasm_multi_memory(false).wasm_memory64(false);
    Engine::new(&config).map_err(|error| error.to_string())
});

/// The function that a call asks of a module, with its number in the ABI.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    GenerateKey = 0,
    Forward = 1,
    Reverse = 2,
    Sign = 3,
    Verify = 4,
    Filter = 5,
}

/// The input of one call. docs/writing-modules.md says which fields each operation uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct Request<'a> {
    pub(crate) parameters: &'a [u8],
    pub(crate) key: &'a [u8],
    pub(crate) nonce: &'a [u8],
    pub(crate) random: &'a [u8],
    pub(crate) context: &'a [u8],
    pub(crate) state: &'a [u8],
    pub(crate) data: &'a [u8],
    pub(crate) extra: &'a [u8],
}

/// Compiles WebAssembly in its binary form, and never anything precompiled.
pub(crate) fn compile(code: &[u8], limits: Limits) -> Result<Module, Defect> {
    if code.len() > Package::MAX_CODE_BYTES {
        return Err(Defect::TooLarge);
    }
    if !code.starts_with(b"\0asm") {
        return Err(Defect::Malformed("it is not a .wasm file".into()));
    }
    let engine = ENGINE.as_ref().map_err(|cause| Defect::Malformed(cause.clone()))?;
    let module = Module::from_binary(engine, code)
        .map_err(|error| Defect::Malformed(format!("{:.200}", format!("{error:#}").replace(char::is_control, " "))))?;
    if let Some(import) = module.imports().next() {
        return Err(Defect::Imports(format!(
            "{:.100}",
            format!("{:?}", format!("{}.{}", import.module(), import.name()))
        )));
    }
    Instance::start(&module, limits).map(|_| module)
}

/// One running copy of a module's code. After an error it must be dropped, since its memory may be in any state.
pub(crate) struct Instance {
    store: Store<MemoryLimiter>,
    memory: Memory,
    make_arena: TypedFunc<u32, u32>,
    call: TypedFunc<(u32, u32, u32, u32, u32), i32>,
    /// The address and length of the buffer, in the module's memory, that holds requests and replies.
    arena: (usize, usize),
}

impl Instance {
    pub(crate) fn start(module: &Module, limits: Limits) -> Result<Self, Defect> {
        let mut store =
            Store::new(module.engine(), MemoryLimiter { bytes: limits.memory_mib << 20, was_exceeded: false });
        store.limiter(|limiter| limiter);
        refuel(&mut store, limits.fuel);
        let instance = wasmtime::Instance::new(&mut store, module, &[]);
        let instance = instance.map_err(|error| Defect::Start(store.data().classify(&error)))?;
        let memory = instance.get_memory(&mut store, "memory").ok_or(Defect::Exports("memory"))?;
        let abi = instance.get_typed_func::<(), u32>(&mut store, "abi").map_err(|_| Defect::Exports("abi() -> i32"))?;
        match abi.call(&mut store, ()).map_err(|error| Defect::Start(store.data().classify(&error)))? {
            ABI_VERSION => {}
            other => return Err(Defect::Abi(other)),
        }
        Ok(Self {
            make_arena: instance
                .get_typed_func(&mut store, "arena")
                .map_err(|_| Defect::Exports("arena(i32) -> i32"))?,
            call: (instance.get_typed_func(&mut store, "call"))
                .map_err(|_| Defect::Exports("call(i32, i32, i32, i32, i32) -> i32"))?,
            store,
            memory,
            arena: (0, 0),
        })
    }

    /// Writes the request into the arena and runs the operation. The reply's fields may hold `reply_capacity` bytes in
    /// all.
    pub(crate) fn call(
        &mut self,
        operation: Operation,
        request: Request<'_>,
        reply_capacity: usize,
        fuel: u64,
    ) -> Result<ReplyLocation, Misbehaviour> {
        let Request { parameters, key, nonce, random, context, state, data, extra } = request;
        let fields = [parameters, key, nonce, random, context, state, data, extra];
        let (length, capacity) =
            (fields.iter().map(|field| 4 + field.len()).sum::<usize>(), REPLY_FRAMING + reply_capacity);
        let start = self.reserve(length + capacity, fuel)?;
        let mut arena = &mut self.memory.data_mut(&mut self.store)[start..start + length];
        for field in fields {
            let (written, rest) = arena.split_at_mut(4 + field.len());
            written[..4].copy_from_slice(&(field.len() as u32).to_le_bytes());
            written[4..].copy_from_slice(field);
            arena = rest;
        }
        refuel(&mut self.store, fuel);
        let arguments = (operation as u32, start as u32, length as u32, (start + length) as u32, capacity as u32);
        match self.call.call(&mut self.store, arguments).map_err(|error| self.store.data().classify(&error))? {
            REJECT => Ok(ReplyLocation(None)),
            BAD_REQUEST => Err(Misbehaviour::Refused),
            replied => {
                let replied = usize::try_from(replied).ok().filter(|replied| *replied <= capacity);
                Ok(ReplyLocation(Some(start + length..start + length + replied.ok_or(Misbehaviour::BadReply)?)))
            }
        }
    }

    pub(crate) fn read(&self, location: ReplyLocation) -> Result<Reply<'_>, Misbehaviour> {
        let Some(range) = location.0 else { return Ok(Reply::default()) };
        decode(&self.memory.data(&self.store)[range]).ok_or(Misbehaviour::BadReply)
    }

    /// Returns the address of an arena of at least `length` bytes, checked to lie within memory. Memory never shrinks,
    /// so the check stays true.
    fn reserve(&mut self, length: usize, fuel: u64) -> Result<usize, Misbehaviour> {
        if self.arena.1 < length {
            let length = length.next_power_of_two();
            refuel(&mut self.store, fuel + ARENA_FUEL_PER_BYTE * length as u64);
            let start = self.make_arena.call(&mut self.store, length as u32);
            let start = start.map_err(|error| self.store.data().classify(&error))? as usize;
            start
                .checked_add(length)
                .filter(|end| *end <= self.memory.data_size(&self.store))
                .ok_or(Misbehaviour::BadReply)?;
            self.arena = (start, length);
        }
        Ok(self.arena.0)
    }
}

/// The range of an instance's memory that holds a reply, or `None` for a rejection.
pub(crate) struct ReplyLocation(Option<std::ops::Range<usize>>);

impl ReplyLocation {
    pub(crate) fn is_rejection(&self) -> bool {
        self.0.is_none()
    }
}

fn refuel(store: &mut Store<MemoryLimiter>, fuel: u64) {
    store.set_fuel(fuel).expect("the engine counts fuel");
}

/// The limit on an instance's memory and table. Exceeding it is a trap, since a module that could retry would keep the
/// host busy at little cost in fuel.
struct MemoryLimiter {
    bytes: usize,
    was_exceeded: bool,
}

impl MemoryLimiter {
    fn classify(&self, error: &wasmtime::Error) -> Misbehaviour {
        match error.downcast_ref() {
            _ if self.was_exceeded => Misbehaviour::OutOfMemory,
            Some(Trap::OutOfFuel) => Misbehaviour::OutOfFuel,
            _ => Misbehaviour::Trapped,
        }
    }

    fn allow(&mut self, desired: usize, limit: usize, declared: Option<usize>) -> wasmtime::Result<bool> {
        self.was_exceeded |= desired > limit.min(declared.unwrap_or(limit));
        if self.was_exceeded { Err(wasmtime::Error::msg("over the limit")) } else { Ok(true) }
    }
}

impl ResourceLimiter for MemoryLimiter {
    fn memory_growing(&mut self, _: usize, desired: usize, declared: Option<usize>) -> wasmtime::Result<bool> {
        self.allow(desired, self.bytes, declared)
    }

    fn table_growing(&mut self, _: usize, desired: usize, declared: Option<usize>) -> wasmtime::Result<bool> {
        self.allow(desired, MAX_TABLE_ELEMENTS, declared)
    }

    fn tables(&self) -> usize {
        1
    }
}
