//! Every setting, and the `SIRTAKI_*` variable that sets it.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use ipnet::IpNet;

use crate::error::{Context, Error, Result};
use crate::net::port_of;

/// The settings of one rank. Start from [`Config::from_env`] or [`Config::default`] and change fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// This process's rank, in place of what its launcher says. `SIRTAKI_RANK`
    pub rank: Option<usize>,
    /// The number of ranks, in place of what the launcher says. `SIRTAKI_SIZE`
    pub size: Option<usize>,
    /// `HOST:PORT` where the ranks meet. Rank 0 listens there, unless the launcher does. `SIRTAKI_RENDEZVOUS`
    pub rendezvous: Option<String>,
    /// Whether the launcher, and not rank 0, listens at `rendezvous`. `SIRTAKI_RENDEZVOUS_HOSTED`
    pub rendezvous_hosted: bool,
    /// For the launcher: the job only serves another, so it neither shows itself nor prints its last operations.
    #[doc(hidden)]
    pub is_auxiliary: bool,
    /// For the bindings: if the ranks are some of a larger job's, their numbers there, by which messages name them.
    #[doc(hidden)]
    pub origins: Vec<usize>,
    /// `HOST:PORT` of the master, which makes the job elastic. `SIRTAKI_MASTER`
    pub master: Option<String>,
    /// This process's name to its master, which no other ever has. `SIRTAKI_WORKER`
    pub worker: Option<String>,
    /// This worker's number on its host, which is its local rank in every generation. `SIRTAKI_SLOT`
    pub slot: Option<usize>,
    /// `HOST:PORT` of each parameter server, with commas between them. `SIRTAKI_SERVERS`
    pub servers: Vec<String>,
    /// Where an elastic job or a parameter server keeps its checkpoints. `SIRTAKI_CHECKPOINT_DIR`
    pub checkpoint_dir: Option<PathBuf>,
    /// The secret that every connection must prove it knows. `SIRTAKI_TOKEN`
    pub token: Option<Token>,
    /// Whether tensors are encrypted between hosts, as all else always is. `SIRTAKI_ENCRYPTION`
    pub encryption: bool,
    /// The interface name or CIDR block to use between hosts. Of several, with commas, the first that this host has.
    /// `SIRTAKI_INTERFACE`
    pub interface: Option<String>,
    /// Splits a machine: ranks with different values count as different hosts. `SIRTAKI_HOST_ID`
    pub host_id: Option<String>,
    /// What carries data between ranks. `SIRTAKI_TRANSPORT`
    pub transport: TransportKind,
    /// What carries tensors that are on GPUs. `SIRTAKI_GPU_TRANSPORT`
    pub gpu_transport: GpuTransport,
    /// The path of `libnccl.so.2`, if the dynamic linker would not find it. `SIRTAKI_NCCL_LIBRARY`
    pub nccl_library: Option<String>,
    /// Overrides the cost model's choice. `SIRTAKI_ALGORITHM`
    pub algorithm: Algorithm,
    /// Makes runs on several hosts repeat bit for bit, by reducing each tensor alone. `SIRTAKI_DETERMINISTIC`
    pub deterministic: bool,
    /// The size at which a batch takes no more tensors; 0 turns fusion off. `SIRTAKI_FUSION_BYTES`
    pub fusion_bytes: usize,
    /// The unit in which data moves. All of the library's buffers are multiples of it. `SIRTAKI_SEGMENT_BYTES`
    pub segment_bytes: usize,
    /// Where rank 0 writes a trace of all ranks. `SIRTAKI_TIMELINE`
    pub timeline: Option<PathBuf>,
    /// How long to wait for all ranks to start. `SIRTAKI_START_TIMEOUT`
    pub start_timeout: Duration,
    /// How long a rank may stay silent before it counts as lost. `SIRTAKI_PEER_TIMEOUT`
    pub peer_timeout: Duration,
    /// How long all ranks may wait for each other before their operations fail. `SIRTAKI_STALL_TIMEOUT`
    pub stall_timeout: Duration,
    /// How often to warn about an operation that waits for a slow rank. `SIRTAKI_STALL_WARNING`
    pub stall_warning: Duration,
    /// Takes the place of TCP for the channels.
    #[cfg(test)]
    pub(crate) in_process: Option<crate::transport::in_process::Network>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rank: None,
            size: None,
            rendezvous: None,
            rendezvous_hosted: false,
            is_auxiliary: false,
            origins: Vec::new(),
            master: None,
            worker: None,
            slot: None,
            servers: Vec::new(),
            checkpoint_dir: None,
            token: None,
            encryption: true,
            interface: None,
            host_id: None,
            transport: TransportKind::Auto,
            gpu_transport: GpuTransport::Auto,
            nccl_library: None,
            algorithm: Algorithm::Auto,
            deterministic: false,
            fusion_bytes: 128 << 20,
            segment_bytes: 256 << 10,
            timeline: None,
            start_timeout: Duration::from_secs(300),
            peer_timeout: Duration::from_secs(30),
            stall_timeout: Duration::from_secs(10),
            stall_warning: Duration::from_secs(60),
            #[cfg(test)]
            in_process: None,
        }
    }
}

impl Config {
    /// The defaults, changed by the `SIRTAKI_*` variables that are set. A value that does not parse is an error.
    pub fn from_env() -> Result<Self> {
        Self::from_vars(&Vars::of_process())
    }

    pub(crate) fn from_vars(vars: &Vars) -> Result<Self> {
        let default = Self::default();
        let config = Self {
            rank: vars.count("SIRTAKI_RANK")?,
            size: vars.count("SIRTAKI_SIZE")?,
            rendezvous: vars.text("SIRTAKI_RENDEZVOUS").map(str::to_owned),
            rendezvous_hosted: vars.parse("SIRTAKI_RENDEZVOUS_HOSTED", flag)?.unwrap_or_default(),
            master: vars.text("SIRTAKI_MASTER").map(str::to_owned),
            worker: vars.text("SIRTAKI_WORKER").map(str::to_owned),
            slot: vars.count("SIRTAKI_SLOT")?,
            servers: vars.text("SIRTAKI_SERVERS").map(list).unwrap_or_default(),
            checkpoint_dir: vars.text("SIRTAKI_CHECKPOINT_DIR").map(PathBuf::from),
            token: vars.text("SIRTAKI_TOKEN").map(Token::new),
            encryption: vars.parse("SIRTAKI_ENCRYPTION", flag)?.unwrap_or(default.encryption),
            interface: vars.text("SIRTAKI_INTERFACE").map(str::to_owned),
            host_id: vars.text("SIRTAKI_HOST_ID").map(str::to_owned),
            transport: vars.parse("SIRTAKI_TRANSPORT", str::parse)?.unwrap_or_default(),
            gpu_transport: vars.parse("SIRTAKI_GPU_TRANSPORT", str::parse)?.unwrap_or_default(),
            nccl_library: vars.text("SIRTAKI_NCCL_LIBRARY").map(str::to_owned),
            algorithm: vars.parse("SIRTAKI_ALGORITHM", str::parse)?.unwrap_or_default(),
            deterministic: vars.parse("SIRTAKI_DETERMINISTIC", flag)?.unwrap_or_default(),
            fusion_bytes: vars.parse("SIRTAKI_FUSION_BYTES", bytes)?.unwrap_or(default.fusion_bytes),
            segment_bytes: vars.parse("SIRTAKI_SEGMENT_BYTES", bytes)?.unwrap_or(default.segment_bytes),
            timeline: vars.text("SIRTAKI_TIMELINE").map(PathBuf::from),
            start_timeout: vars.parse("SIRTAKI_START_TIMEOUT", duration)?.unwrap_or(default.start_timeout),
            peer_timeout: vars.parse("SIRTAKI_PEER_TIMEOUT", duration)?.unwrap_or(default.peer_timeout),
            stall_timeout: vars.parse("SIRTAKI_STALL_TIMEOUT", duration)?.unwrap_or(default.stall_timeout),
            stall_warning: vars.parse("SIRTAKI_STALL_WARNING", duration)?.unwrap_or(default.stall_warning),
            ..default
        };
        config.validate()?;
        Ok(config)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if !self.segment_bytes.is_power_of_two() || !(1 << 10..=16 << 20).contains(&self.segment_bytes) {
            return Err(Error::config(format!(
                "SIRTAKI_SEGMENT_BYTES is {}, which is not a power of two from 1KiB to 16MiB",
                self.segment_bytes
            )));
        }
        let allowed = Duration::from_millis(10)..=Duration::from_secs(365 * 24 * 3600);
        for (name, value) in [
            ("SIRTAKI_START_TIMEOUT", self.start_timeout),
            ("SIRTAKI_PEER_TIMEOUT", self.peer_timeout),
            ("SIRTAKI_STALL_TIMEOUT", self.stall_timeout),
            ("SIRTAKI_STALL_WARNING", self.stall_warning),
        ] {
            if !allowed.contains(&value) {
                return Err(Error::config(format!("{name} is {value:?}, which is not between 10ms and 365d")));
            }
        }
        let named = [("SIRTAKI_RENDEZVOUS", self.rendezvous.as_slice()), ("SIRTAKI_MASTER", self.master.as_slice())];
        for (name, addresses) in named.into_iter().chain([("SIRTAKI_SERVERS", &self.servers[..])]) {
            if let Some(address) = addresses.iter().find(|address| port_of(address).is_none()) {
                return Err(Error::config(format!("{name}: {address:?} is not HOST:PORT")));
            }
        }
        Ok(())
    }

    /// The settings that must be the same on all ranks, by name.
    pub(crate) fn shared(&self) -> Vec<(String, String)> {
        [
            ("SIRTAKI_TRANSPORT", self.transport.to_string()),
            ("SIRTAKI_ENCRYPTION", if self.encryption { "on" } else { "off" }.to_owned()),
            ("SIRTAKI_GPU_TRANSPORT", self.gpu_transport.to_string()),
            ("SIRTAKI_ALGORITHM", self.algorithm.to_string()),
            ("SIRTAKI_DETERMINISTIC", u8::from(self.deterministic).to_string()),
            ("SIRTAKI_FUSION_BYTES", self.fusion_bytes.to_string()),
            ("SIRTAKI_SEGMENT_BYTES", self.segment_bytes.to_string()),
            ("SIRTAKI_PEER_TIMEOUT", format!("{:?}", self.peer_timeout)),
            ("SIRTAKI_STALL_TIMEOUT", format!("{:?}", self.stall_timeout)),
        ]
        .map(|(name, value)| (name.to_owned(), value))
        .into()
    }

    /// This machine's address on [`interface`](Self::interface), if one is set.
    #[doc(hidden)]
    pub fn interface_address(&self) -> Result<Option<IpAddr>> {
        let Some(wanted) = &self.interface else { return Ok(None) };
        let interfaces = if_addrs::get_if_addrs().or_could_not("list the network interfaces")?;
        let address_on = |wanted: &str| {
            let block = wanted.parse::<IpNet>().ok();
            let matching = interfaces.iter().filter(|it| block.map_or(it.name == wanted, |net| net.contains(&it.ip())));
            matching.map(|it| it.ip()).min_by_key(IpAddr::is_ipv6)
        };
        let address = wanted.split(',').map(str::trim).find_map(address_on).ok_or_else(|| {
            let found: Vec<_> = interfaces.iter().map(|it| format!("{} ({})", it.name, it.ip())).collect();
            Error::config(format!("SIRTAKI_INTERFACE: {wanted:?} matches none of {}", found.join(", ")))
        })?;
        Ok(Some(address))
    }
}

/// Defines an enum whose variants are read and written by name.
macro_rules! named_choices {
    ($(#[$meta:meta])* $type:ident { $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type { $($(#[$variant_meta])* $variant,)* }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $name,)* })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text.to_ascii_lowercase().replace('_', "-").as_str() {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(Error::config(format!("{text:?} is not one of {}", [$($name),*].join(", ")))),
                }
            }
        }
    };
}

named_choices! {
    /// What carries data between ranks.
    TransportKind {
        /// Shared memory within a host. Between hosts MPI if it is built in and started the job, else TCP.
        #[default]
        Auto = "auto",
        /// Shared memory within a host, TCP between hosts.
        SharedMemoryAndTcp = "shm+tcp",
        /// TCP between all ranks, within a host too.
        Tcp = "tcp",
        /// MPI between all ranks, within a host too.
        Mpi = "mpi",
    }
}

named_choices! {
    /// What carries tensors that are on GPUs.
    GpuTransport {
        /// NCCL, or host memory if some ranks share a GPU.
        #[default]
        Auto = "auto",
        /// NCCL between all ranks.
        Nccl = "nccl",
        /// NCCL within a host. Between hosts, pinned host memory and the [`TransportKind`].
        NcclAndHost = "nccl+host",
        /// Pinned host memory and the [`TransportKind`] between all ranks, which needs no NCCL.
        Host = "host",
    }
}

named_choices! {
    /// How an allreduce is scheduled.
    Algorithm {
        /// Whichever the cost model expects to be fastest.
        #[default]
        Auto = "auto",
        /// One pipelined ring through all ranks.
        Ring = "ring",
        /// Recursive halving, then recursive doubling.
        HalvingDoubling = "halving-doubling",
        /// Shared memory within each host, a ring between hosts.
        Hierarchical = "hierarchical",
        /// MPI's own collectives, for every operation on the whole job.
        Mpi = "mpi",
    }
}

/// A job's secret. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

impl Token {
    /// A token with this text, which should be long and random.
    pub fn new(secret: impl Into<String>) -> Self {
        Self(secret.into())
    }

    /// A new random token.
    pub fn generate() -> Result<Self> {
        let random = crate::os::random().or_could_not("make a token")?;
        Ok(Self(blake3::Hash::from_bytes(random).to_string()))
    }

    /// The secret itself, to pass to a rank in `SIRTAKI_TOKEN`. Keep it off command lines.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Environment variables. Space around a value is ignored, and an empty one counts as unset.
pub(crate) struct Vars(Vec<(String, String)>);

impl Vars {
    pub fn of_process() -> Self {
        std::env::vars_os().map(|(k, v)| (k.to_string_lossy().into_owned(), v.to_string_lossy().into_owned())).collect()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn count(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, |text| text.parse().map_err(|_| is_not(text, "a whole number")))
    }

    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.text(name).map(parse).transpose().map_err(|error| Error::config(format!("{name}: {error}")))
    }
}

/// Like [`Config::from_env`], with these variables in place of the process's own.
pub fn with_variables(variables: impl IntoIterator<Item = (String, String)>) -> Result<Config> {
    Config::from_vars(&variables.into_iter().chain(Vars::of_process().0).collect())
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Vars {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

fn is_not(text: &str, expected: &str) -> Error {
    Error::config(format!("{text:?} is not {expected}"))
}

fn list(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn flag(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(is_not(text, "on or off, or 1 or 0")),
    }
}

fn bytes(text: &str) -> Result<usize> {
    let size = text.parse::<ByteSize>().ok().and_then(|size| size.0.try_into().ok());
    size.ok_or_else(|| is_not(text, "a size such as 65536 or 64KiB"))
}

fn duration(text: &str) -> Result<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration.ok_or_else(|| is_not(text, "a time such as 30, 500ms or 2min"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(vars: &[(&str, &str)]) -> Result<Config> {
        Config::from_vars(&vars.iter().copied().collect())
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let config = config(&[
            ("SIRTAKI_PEER_TIMEOUT", " 1.5 "),
            ("SIRTAKI_STALL_TIMEOUT", "2min"),
            ("SIRTAKI_FUSION_BYTES", "8 MiB"),
            ("SIRTAKI_ALGORITHM", "Halving_Doubling"),
            ("SIRTAKI_DETERMINISTIC", "TRUE"),
            ("SIRTAKI_TOKEN", "secret\r\n"),
            ("SIRTAKI_RENDEZVOUS", "[::1]:29400"),
            ("SIRTAKI_TRANSPORT", ""),
            ("SIRTAKI_SERVERS", "a:1, b:2,"),
        ]);
        let expected = Config {
            peer_timeout: Duration::from_millis(1500),
            stall_timeout: Duration::from_secs(120),
            fusion_bytes: 8 << 20,
            algorithm: Algorithm::HalvingDoubling,
            deterministic: true,
            token: Some(Token::new("secret")),
            rendezvous: Some("[::1]:29400".into()),
            servers: vec!["a:1".into(), "b:2".into()],
            ..Config::default()
        };
        assert!(!format!("{expected:?}").contains("secret"));
        assert_eq!(config, Ok(expected));
    }

    #[test]
    fn a_bad_value_is_an_error_that_names_its_variable() {
        for (name, value) in [
            ("SIRTAKI_RANK", "-1"),
            ("SIRTAKI_PEER_TIMEOUT", "soon"),
            ("SIRTAKI_PEER_TIMEOUT", "0"),
            ("SIRTAKI_START_TIMEOUT", "inf"),
            ("SIRTAKI_SEGMENT_BYTES", "3000"),
            ("SIRTAKI_FUSION_BYTES", "lots"),
            ("SIRTAKI_DETERMINISTIC", "2"),
            ("SIRTAKI_ENCRYPTION", "of"),
            ("SIRTAKI_TRANSPORT", "pigeon"),
            ("SIRTAKI_RENDEZVOUS", "worker-0"),
            ("SIRTAKI_MASTER", "master"),
            ("SIRTAKI_SERVERS", "ps-0"),
        ] {
            let message = config(&[(name, value)]).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(value), "{message}");
        }
    }

    #[test]
    fn an_interface_is_found_by_name_or_block() {
        let address = |wanted| config(&[("SIRTAKI_INTERFACE", wanted)]).unwrap().interface_address();
        assert_eq!(address("absent0, lo"), address("lo"));
        assert_eq!(address("lo"), Ok(Some([127, 0, 0, 1].into())));
        assert_eq!(address("127.0.0.0/8"), Ok(Some([127, 0, 0, 1].into())));
        assert!(address("nothing0").unwrap_err().to_string().contains("lo (127.0.0.1)"));
    }
}
