//! Command lines that run a script on another host.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};

use super::protocol::AGENT_COMMAND;
use crate::hostfile::{Host, split_port};

/// A way to another host, with the user's options for it.
pub enum Shell {
    Ssh(Vec<OsString>),
    Kubectl(Vec<OsString>),
}

/// The launcher has no terminal to ask on, and must not wait for ever. ssh takes an option's first value, so the user's
/// own win.
const SSH_OPTIONS: [&str; 7] = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=30"];

impl Shell {
    pub fn is_for_pods(&self) -> bool {
        matches!(self, Self::Kubectl(_))
    }

    /// Fails if `host` has a port that this way cannot use.
    pub fn check(&self, host: &str) -> Result<()> {
        match split_port(host) {
            (pod, Some(port)) if self.is_for_pods() => bail!("{pod} has port={port}, which is for ssh, not kubectl"),
            _ => Ok(()),
        }
    }

    /// The words before the host, and those between it and the script. A host's own `port` comes first, and so wins.
    fn frame(&self, port: Option<&str>) -> (Vec<OsString>, &'static [&'static str]) {
        let (head, options, tail, between): (&[_], _, &[_], &[_]) = match self {
            Self::Ssh(options) => (&["ssh"], options, &SSH_OPTIONS, &[]),
            Self::Kubectl(options) => (&["kubectl", "exec", "-i"], options, &["--quiet"], &["--", "/bin/sh", "-c"]),
        };
        let head = head.iter().copied().chain(port.into_iter().flat_map(|port| ["-p", port]));
        (head.map(Into::into).chain(options.clone()).chain(tail.iter().map(Into::into)).collect(), between)
    }

    /// Starts the agent on `host`: `program` if that host has it too, else the `sirtaki` in its `PATH`.
    pub fn start_agent(&self, host: &str, program: &Path) -> Vec<OsString> {
        let mut script = OsString::from("test -x ");
        for part in [&quote([program]), OsStr::new(" && exec "), &quote([program])] {
            script.push(part);
        }
        script.push(format!(" {AGENT_COMMAND} || exec sirtaki {AGENT_COMMAND}"));
        self.run(host, script)
    }

    pub fn run(&self, host: &str, script: OsString) -> Vec<OsString> {
        let (login, port) = split_port(host);
        let (before, between) = self.frame(port);
        before.into_iter().chain([login.as_str()].iter().chain(between).map(Into::into)).chain([script]).collect()
    }

    /// Whether mpirun's own ssh would get to `hosts` just as well.
    pub fn is_plain_ssh(&self, hosts: &[Host]) -> bool {
        matches!(self, Self::Ssh(options) if options.is_empty())
            && hosts.iter().all(|it| split_port(&it.name).1.is_none())
    }

    /// A script that mpirun can call like ssh, for each of `hosts`. It takes the job's token there by standard input, so
    /// that mpirun's daemons have it for their ranks, and need not get it over their own plain connections. It runs
    /// the commands `first` before all else.
    pub fn as_script(&self, first: &OsStr, hosts: &[Host]) -> OsString {
        let receive = |shell| {
            format!(r#"read -r SIRTAKI_TOKEN && read -r line && export SIRTAKI_TOKEN && exec {shell} -c "$line""#)
        };
        let call = |port| {
            let (before, between) = self.frame(port);
            let (target, after) = match self {
                Self::Ssh(_) => (r#" "$@" "#, quote([quote(["/bin/sh", "-c", &receive(r#""${SHELL:-/bin/sh}""#)])])),
                Self::Kubectl(_) => (r#" "$host" "#, quote(between.iter().copied().chain([&*receive("/bin/sh")]))),
            };
            OsString::from_iter([") exec ".into(), quote(before), target.into(), after, ";;\n".into()])
        };
        let mut script = OsString::from_iter(["#!/bin/sh\n".as_ref(), first, SPLIT_ARGUMENTS.as_ref()]);
        let hosts: Vec<_> = hosts.iter().map(|host| split_port(&host.name)).collect();
        if hosts.iter().any(|(_, port)| port.is_some()) {
            hosts.into_iter().for_each(|(login, port)| script.extend([quote([login]), call(port)]));
            // One that mpirun has renamed must not get the wrong port.
            script.push("*) echo \"sirtaki: mpirun asks for a host whose port is not known: $host\" >&2; exit 255;;\n");
        } else {
            script.extend(["*".into(), call(None)]);
        }
        script.push("esac <<END\n$SIRTAKI_TOKEN\n$command\nEND\n");
        script
    }
}

/// It leaves ssh's options and the host in `$@`.
const SPLIT_ARGUMENTS: &str = r#"next=option host= command=
for word; do
    shift
    [ $next = command ] || set -- "$@" "$word"
    case "$next $word" in
        command*) command="$command $word";;
        value*) next=option;;
        "option -"[BbcDEeFIiJLlmOoPpQRSWw]) next=value;;
        "option -"*) ;;
        *) next=command host=$word;;
    esac
done
case $host in
"#;

/// `words` as one line that a POSIX shell reads back as the same words.
pub fn quote(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> OsString {
    let quote = |word: &OsStr| match word.as_bytes() {
        // These are quoted for the sake of other shells, or only matter in the first word.
        plain if !plain.is_empty() && plain.iter().all(|c| c.is_ascii_alphanumeric() || b"-_./:,=@+".contains(c)) => {
            plain.to_vec()
        }
        other => shlex::bytes::Quoter::new().allow_nul(true).quote(other).unwrap_or_default().into_owned(),
    };
    let words: Vec<_> = words.into_iter().map(|word| quote(word.as_ref())).collect();
    OsStr::from_bytes(&words.join(&b' ')).to_owned()
}
