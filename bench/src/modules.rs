//! What each module and stack adds to one event, at each end, beside the figures of the GridStat paper.

use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sealbus_crypto::module::{Authenticator, KeyedTransform, Library, Module, Package, Parameters, Signer};
use sealbus_crypto::{Secret, SystemEntropy, builtin};
use sealbus_wasm::ModuleCache;

pub const MAX_SANDBOX_RATIO: f64 = 5.0;
const SIZES: [usize; 2] = [4, 200];
/// Associated data as long as a real chunk's.
const CONTEXT: [u8; 140] = [7; 140];
const ROUNDS: usize = 15;
const ROUND_TIME: Duration = Duration::from_millis(15);

/// The paper's figures for one stack, in nanoseconds: at the publisher for an integer and for 200 bytes, then the same
/// at the subscriber.
type PaperFigures = [u32; 4];

const TABLE_1: [(&str, PaperFigures); 12] = [
    ("blowfish", [7_336, 16_091, 9_318, 32_263]),
    ("aes", [8_341, 16_203, 8_101, 33_231]),
    ("des", [8_059, 22_945, 9_561, 42_486]),
    ("triple-des", [9_748, 43_642, 12_473, 70_439]),
    ("one-time-pad-obf", [8_303, 34_314, 7_489, 28_314]),
    ("aes-obfuscation", [52_804, 57_260, 34_134, 58_800]),
    ("simple-auth", [2_161, 2_189, 2_332, 2_414]),
    ("rsa", [114_000_000, 114_000_000, 933_402, 944_225]),
    ("crc", [2_589, 16_789, 2_654, 17_075]),
    ("md5", [5_197, 7_721, 4_815, 6_804]),
    ("sha-1", [6_490, 9_823, 5_938, 9_423]),
    ("sha-512", [11_051, 17_698, 12_481, 19_028]),
];

const TABLE_2: [(&str, PaperFigures); 8] = [
    ("md5,blowfish", [16_612, 27_208, 14_736, 35_231]),
    ("blowfish,md5", [12_746, 24_588, 10_412, 34_434]),
    ("one-time-pad-obf,blowfish,md5", [14_042, 54_404, 14_736, 52_885]),
    ("one-time-pad-obf,aes,sha-1", [15_376, 60_701, 15_946, 60_111]),
    ("one-time-pad-obf,blowfish,simple-auth", [13_393, 46_717, 11_392, 39_115]),
    ("aes-obfuscation,triple-des,sha-512", [70_602, 135_048, 59_304, 108_073]),
    ("one-time-pad-obf,blowfish,sha-1,simple-auth", [15_068, 59_583, 16_577, 49_986]),
    ("one-time-pad-obf,crc,blowfish,simple-auth", [15_765, 121_353, 13_280, 96_782]),
];

const OWN: [&str; 9] = [
    "aes-256-gcm",
    "aes-256-gcm-siv",
    "chacha20-poly1305",
    "example-chacha",
    "pad",
    "ed25519",
    "ml-dsa-65",
    "ed25519-ml-dsa-65",
    "aes-256-gcm,ed25519",
];

/// Prints the tables in Markdown, and returns what the sandboxed cipher costs against the native one, at the worse end.
pub fn measure() -> Result<f64> {
    let module_cache = ModuleCache::new(|module, misbehaviour| eprintln!("{module} {misbehaviour}"));
    let published = |(stack, figures): &(&'static str, PaperFigures)| (*stack, Some(*figures));
    let tables = [
        TABLE_1.iter().map(published).collect(),
        TABLE_2.iter().map(published).collect(),
        OWN.map(|stack| (stack, None)).to_vec(),
    ];
    println!("microseconds for one event, with the paper's figure in brackets:");
    for table in tables {
        println!(
            "\n| Modules | Publisher, integer | Publisher, 200 B | Subscriber, integer | \
             Subscriber, 200 B |\n|---|--:|--:|--:|--:|"
        );
        for (stack, published) in table {
            let [integer, text] =
                time(&mut [Ends::new(&module_cache, stack, SIZES[0])?, Ends::new(&module_cache, stack, SIZES[1])?])?;
            let cell = |(index, nanos): (usize, f64)| match published {
                Some(paper) => format!("{} ({})", micros(nanos), micros(paper[index].into())),
                None => micros(nanos),
            };
            let cells: Vec<String> =
                [integer[0], text[0], integer[1], text[1]].into_iter().enumerate().map(cell).collect();
            println!("| `{stack}` | {} |", cells.join(" | "));
        }
    }
    let [sandboxed, native] = time(&mut [
        Ends::new(&module_cache, "example-chacha", 200)?,
        Ends::new(&module_cache, "chacha20-poly1305", 200)?,
    ])?;
    println!("\nChaCha20-Poly1305 on 200 bytes, sandboxed against native (target: at most {MAX_SANDBOX_RATIO}):");
    for (index, end) in ["publisher", "subscriber"].iter().enumerate() {
        println!(
            "  {end:<12}{} / {} = {:.2}",
            micros(sandboxed[index]),
            micros(native[index]),
            sandboxed[index] / native[index]
        );
    }
    Ok((sandboxed[0] / native[0]).max(sandboxed[1] / native[1]))
}

/// Median nanoseconds at the publisher and at the subscriber. The two cases take turns.
fn time(cases: &mut [Ends; 2]) -> Result<[[f64; 2]; 2]> {
    let mut rounds: [[Vec<f64>; 2]; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (case, [sealing, opening]) in cases.iter_mut().zip(&mut rounds) {
            sealing.push(mean_nanos(|| case.seal())?);
            opening.push(mean_nanos(|| case.open())?);
        }
    }
    Ok(rounds.map(|ends| {
        ends.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        })
    }))
}

/// Returns the mean time of a call. The clock is read after ever longer runs of calls, so that reading it costs
/// nothing.
fn mean_nanos(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (started, mut calls) = (Instant::now(), 0_u32);
    while started.elapsed() < ROUND_TIME {
        let more = calls / 2 + 1;
        (0..more).try_for_each(|_| call())?;
        calls += more;
    }
    Ok(started.elapsed().as_nanos() as f64 / f64::from(calls))
}

fn micros(nanos: f64) -> String {
    let micros = nanos / 1000.0;
    format!("{micros:.*}", if micros < 10.0 { 2 } else { usize::from(micros < 100.0) })
}

/// A publisher and a subscriber, each with its own instances.
struct Ends {
    transforms: Vec<[Box<dyn KeyedTransform>; 2]>,
    authenticators: Vec<Authentication>,
    event: Vec<u8>,
    nonce: u64,
    sealed: Vec<u8>,
    opened: Vec<u8>,
}

/// One authenticator of a stack, at both ends, with its last proof.
struct Authentication {
    signer: Box<dyn Signer>,
    verifier: Arc<dyn Authenticator>,
    public_key: Vec<u8>,
    proof: Vec<u8>,
}

impl Ends {
    fn new(module_cache: &ModuleCache, stack: &str, size: usize) -> Result<Self> {
        let (transforms, authenticators, nonce, sealed, opened) = Default::default();
        let mut ends = Self { transforms, authenticators, event: vec![42; size], nonce, sealed, opened };
        for name in stack.split(',') {
            let key = Secret::generate(&mut SystemEntropy);
            match load(module_cache, name)? {
                Module::Transform(module) => ends.transforms.push([module.with_key(&key), module.with_key(&key)]),
                Module::Authenticator(verifier) => {
                    let signer = verifier.with_seed(&key)?;
                    ends.authenticators.push(Authentication {
                        public_key: signer.public_key(),
                        signer,
                        verifier,
                        proof: Vec::new(),
                    });
                }
                Module::Filter(_) => bail!("{name} is a filter"),
            }
        }
        Ok(ends)
    }

    fn seal(&mut self) -> Result<()> {
        self.nonce += 1;
        self.sealed.clone_from(black_box(&self.event));
        for [module, _] in &mut self.transforms {
            module.forward(self.nonce, &CONTEXT, &mut self.sealed)?;
        }
        for one in &mut self.authenticators {
            one.proof = one.signer.sign(&self.sealed)?;
        }
        Ok(())
    }

    fn open(&mut self) -> Result<()> {
        for one in &self.authenticators {
            one.verifier.verify(&one.public_key, &self.sealed, &one.proof)?;
        }
        self.opened.clone_from(black_box(&self.sealed));
        for [_, module] in self.transforms.iter_mut().rev() {
            module.reverse(self.nonce, &CONTEXT, &mut self.opened)?;
        }
        ensure!(self.opened == self.event, "an event did not come back whole");
        Ok(())
    }
}

fn load(module_cache: &ModuleCache, name: &str) -> Result<Module> {
    if let Some(module) = builtin::named(name) {
        return module.with(&Parameters::default()).map_err(anyhow::Error::msg);
    }
    let read = |extension| {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../modules/{name}.{extension}"));
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let package =
        Package { policy: read("toml")?.into(), code: read("wasm")?.into(), key_generator: Default::default() };
    module_cache.add(package.clone());
    Ok(module_cache.load(&package.hash(), &Parameters::default())?)
}
