//! A module's policy file, and the rules that it must obey.

use std::collections::BTreeMap;

use sealbus_crypto::module::{Kind, ModuleSummary, Package, Parameters, Stage};
use sealbus_model::check_label;
use serde::{Deserialize, Deserializer, de};

use crate::Defect;

pub(crate) const ABI_VERSION: u32 = 1;
const MAX_VECTORS: usize = 16;

/// An author's declaration of a module: its kind, sizes, limits and test vectors. The host enforces every size and
/// limit.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    abi: u32,
    pub(crate) name: String,
    version: u32,
    pub(crate) kind: Kind,
    #[serde(default)]
    description: String,
    #[serde(default)]
    legacy: bool,
    /// The name of the key generator's file, which is beside the policy. `None` if the module has no generator.
    pub key_generator: Option<String>,
    /// The parameters' names, each with its default.
    #[serde(default)]
    parameters: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) sizes: Sizes,
    #[serde(default)]
    pub(crate) limits: Limits,
    #[serde(default)]
    pub(crate) vectors: Vec<Vector>,
}

/// The sizes, in bytes, of a module's inputs and outputs.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Sizes {
    pub(crate) key: usize,
    pub(crate) nonce: usize,
    pub(crate) random: usize,
    pub(crate) state: usize,
    pub(crate) proof: usize,
    /// The bytes that a transform may add.
    overhead: usize,
    /// Whether a transform may also double its input.
    doubles: bool,
}

/// The memory and fuel that a module may use.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    pub(crate) memory_mib: usize,
    pub(crate) fuel: u64,
    pub(crate) fuel_per_byte: u64,
    /// The fuel for generating a key. `None` means the same as `fuel`.
    pub(crate) key_generator_fuel: Option<u64>,
}

/// A test vector: the inputs of one call, and its expected output.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Vector {
    pub(crate) parameters: Parameters,
    pub(crate) key: HexBytes,
    /// The key for reversing or verifying, or `None` if it is `key`.
    pub(crate) receiver_key: Option<HexBytes>,
    pub(crate) nonce: HexBytes,
    pub(crate) random: HexBytes,
    pub(crate) context: HexBytes,
    pub(crate) state: HexBytes,
    pub(crate) data: HexBytes,
    pub(crate) output: HexBytes,
    /// A filter's expected verdict. `None` for other kinds.
    pub(crate) passes: Option<bool>,
}

/// Bytes that a policy writes in hexadecimal.
#[derive(Debug, Clone, Default)]
pub(crate) struct HexBytes(pub(crate) Vec<u8>);

impl Policy {
    pub fn parse(bytes: &[u8]) -> Result<Self, Defect> {
        if bytes.len() > Package::MAX_POLICY_BYTES {
            return Err(Defect::Policy(format!("it is larger than {} bytes", Package::MAX_POLICY_BYTES)));
        }
        let policy: Self = toml::from_slice(bytes).map_err(|error| {
            let before = error.span().and_then(|span| bytes.get(..span.start)).unwrap_or_default();
            let line = 1 + before.iter().filter(|byte| **byte == b'\n').count();
            Defect::Policy(format!("line {line}: {}", error.message().replace(char::is_control, " ")))
        })?;
        policy.check().map(|()| policy).map_err(Defect::Policy)
    }

    pub fn summary(&self) -> ModuleSummary {
        ModuleSummary {
            name: self.name.clone(),
            version: self.version,
            kind: self.kind,
            description: self.description.clone(),
            is_legacy: self.legacy,
            parameters: self.parameters.keys().cloned().collect(),
            doubles_size: self.sizes.doubles,
        }
    }

    /// Encodes parameters as a module is given them: `name=value`, one on each line, with defaults filled in.
    pub(crate) fn encode_parameters(&self, given: &Parameters) -> Vec<u8> {
        let line = |(name, default): (&String, &String)| format!("{name}={}\n", given.get(name).unwrap_or(default));
        self.parameters.iter().map(line).collect::<String>().into_bytes()
    }

    fn check(&self) -> Result<(), String> {
        let (sizes, limits, stage) = (self.sizes, self.limits, self.kind.stage());
        for name in [&self.name].into_iter().chain(self.parameters.keys()) {
            check_label("module or parameter", name).map_err(|error| error.to_string())?;
        }
        let is_line = |text: &String| text.len() <= 200 && !text.contains(char::is_control);
        let is_file_name = |name: &String| is_line(name) && !name.contains(['/', '\\']);
        let rules = [
            (self.abi == ABI_VERSION, "`abi` must be 1"),
            (!self.name.contains(char::is_uppercase), "`name` must be in lower case"),
            (self.parameters.len() <= 16, "a module has at most 16 parameters"),
            (
                self.parameters.values().chain([&self.description]).all(is_line),
                "`description` and each default are one line of at most 200 bytes",
            ),
            (self.key_generator.iter().all(is_file_name), "`key_generator` names a file beside the policy"),
            (self.key_generator.is_none() || stage != Stage::Events, "a filter has no key generator"),
            (sizes.key.max(sizes.random) <= 4096, "`sizes.key` and `sizes.random` are at most 4096"),
            (sizes.nonce == 0 || (8..=64).contains(&sizes.nonce), "`sizes.nonce` is 0, or from 8 to 64"),
            (sizes.overhead <= 4096, "`sizes.overhead` is at most 4096"),
            (sizes.state <= 64 << 10, "`sizes.state` is at most 65536"),
            (
                stage != Stage::Batches || (1..=60_000).contains(&sizes.proof),
                "an authenticator's `sizes.proof` is from 1 to 60000",
            ),
            ((1..=64).contains(&limits.memory_mib), "`limits.memory_mib` is from 1 to 64"),
            (limits.fuel <= 2_000_000_000, "`limits.fuel` is at most 2_000_000_000"),
            (limits.fuel_per_byte <= 4000, "`limits.fuel_per_byte` is at most 4_000"),
            (
                limits.key_generator_fuel.is_none_or(|fuel| stage == Stage::Batches && fuel <= 100_000_000_000),
                "`limits.key_generator_fuel` is only for an authenticator, and at most 100_000_000_000",
            ),
            ((1..=MAX_VECTORS).contains(&self.vectors.len()), "it needs from 1 to 16 [[vectors]]"),
            (
                self.vectors.iter().all(|vector| vector.passes.is_some() == (stage == Stage::Events)),
                "each vector of a filter, and of no other kind, says whether the event `passes`",
            ),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err((*rule).to_owned()))
    }
}

impl Sizes {
    pub(crate) fn max_output(&self, length: usize) -> usize {
        length * (1 + usize::from(self.doubles)) + self.overhead
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory_mib: 16, fuel: 5_000_000, fuel_per_byte: 500, key_generator_fuel: None }
    }
}

impl<'de> Deserialize<'de> for HexBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let digits: String = String::deserialize(deserializer)?.split_whitespace().collect();
        hex::decode(digits).map(Self).map_err(|_| de::Error::custom("expected pairs of hexadecimal digits"))
    }
}
