//! Lists of hosts, in the dialects of Open MPI, MPICH, Intel MPI and Horovod.

use std::collections::{HashMap, HashSet};
use std::net::Ipv6Addr;
use std::path::Path;

use crate::error::{Error, Result};
use crate::input::{self, quoted};

/// As many as a job can have ranks.
pub(crate) const MAX_SLOTS: usize = 65_536;
const MAX_FILE_MIB: u64 = 16;

/// A machine or pod, and how many ranks it takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// A name or an IP address, without brackets. `USER@` may come first.
    pub name: String,
    /// The number of ranks.
    pub slots: usize,
}

impl Host {
    /// A host with this name or IP address.
    pub fn new(name: impl Into<String>, slots: usize) -> Self {
        Self { name: name.into(), slots }
    }

    /// The name without a user.
    pub(crate) fn address(&self) -> &str {
        self.name.rsplit('@').next().unwrap_or_default()
    }

    /// `NAME:SLOTS`
    pub(crate) fn with_colon(&self) -> String {
        let (user, address) = self.name.split_at(self.name.len() - self.address().len());
        let Self { name, slots } = self;
        if address.contains(':') { format!("{user}[{address}]:{slots}") } else { format!("{name}:{slots}") }
    }
}

/// Who is to read a hostfile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// `HOST slots=N`
    #[default]
    OpenMpi,
    /// `HOST:N`
    Mpich,
    /// `HOST:N`
    Intel,
    /// `HOST:N`, as a discovery script prints it for Horovod
    Discovery,
}

/// One line for each host.
pub fn format(hosts: &[Host], format: Format) -> String {
    let line = |host: &Host| match format {
        Format::OpenMpi => format!("{} slots={}\n", host.name, host.slots),
        Format::Mpich | Format::Intel | Format::Discovery => host.with_colon() + "\n",
    };
    hosts.iter().map(line).collect()
}

/// [`parse`]s a file of at most 16 MiB, or standard input for `-`.
pub(crate) fn read(path: impl AsRef<Path>) -> Result<Vec<Host>> {
    input::parse_file(path.as_ref(), MAX_FILE_MIB, parse)
}

/// Reads a hostfile of any [`Format`]. A bare name has one slot, and the slots of a repeated host add up.
pub fn parse(text: &str) -> Result<Vec<Host>> {
    merge(input::lines(text).map(|(number, line)| host(line, 1).map_err(|problem| Error::at_line(number, problem))))
        .and_then(at_least_one)
}

/// Reads `a:4,b:4`.
pub(crate) fn parse_list(text: &str) -> Result<Vec<Host>> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    merge(entries.map(|entry| host(entry, 1).map_err(Error::Input))).and_then(at_least_one)
}

/// Reads what a discovery script printed, which may be nothing. A bare name has `slots`, and of a repeated host the
/// first entry counts.
pub(crate) fn parse_discovered(text: &str, slots: usize) -> Result<Vec<Host>> {
    let entries = input::lines(text).flat_map(|(number, line)| {
        // The commas in MPICH's `binding=user:0,1` part no hosts.
        let is_list = !line.to_ascii_lowercase().contains("binding=");
        line.split(move |c| c == ',' && is_list).map(move |entry| (number, entry.trim()))
    });
    let entries = entries.filter(|(_, entry)| !entry.is_empty());
    let hosts = entries.map(|(number, entry)| host(entry, slots).map_err(|problem| Error::at_line(number, problem)));
    let mut seen = HashSet::new();
    merge(hosts.filter(|host| host.as_ref().map_or(true, |host| seen.insert(host.name.to_ascii_lowercase()))))
}

fn at_least_one(hosts: Vec<Host>) -> Result<Vec<Host>> {
    if hosts.is_empty() { Err(Error::Input("it names no host with a slot".into())) } else { Ok(hosts) }
}

fn merge(entries: impl Iterator<Item = Result<Host>>) -> Result<Vec<Host>> {
    let (mut hosts, mut places, mut total) = (Vec::<Host>::new(), HashMap::new(), 0_usize);
    for entry in entries.filter(|entry| !matches!(entry, Ok(Host { slots: 0, .. }))) {
        let Host { name, slots } = entry?;
        total = total.saturating_add(slots);
        if total > MAX_SLOTS {
            return Err(Error::Input(format!("the hosts have more slots than the limit of {MAX_SLOTS}")));
        }
        let place = *places.entry(name.to_ascii_lowercase()).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(host) => host.slots += slots,
            None => hosts.push(Host { name, slots }),
        }
    }
    Ok(hosts)
}

fn host(line: &str, default_slots: usize) -> Result<Host, String> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = line.split_whitespace();
    let first = words.next().unwrap_or_default();
    let (mut user, place) = first.rsplit_once('@').map_or((None, first), |(user, place)| (Some(user), place));
    let (address, count) = split_count(place);
    let count = count.map(|count| if count.is_empty() { words.next().unwrap_or_default() } else { count });
    let (mut slots, mut max_slots) = (count.map(|count| number(count, first)).transpose()?, None);
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or_default();
        match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" if slots.is_some() => {
                return Err(format!("{} has its slots twice", quoted(first)));
            }
            "slots" | "cpu" | "count" => slots = Some(number(value, word)?),
            "max_slots" | "slots_max" => max_slots = Some(number(value, word)?),
            "user" | "username" => user = Some(value),
            // MPICH's, about processors and interfaces.
            "binding" | "ifhn" => {}
            _ => return Err(format!("{} is not understood; write HOST slots=N or HOST:N", quoted(word))),
        }
    }
    if let Some((slots, most)) = slots.zip(max_slots).filter(|(slots, most)| slots > most) {
        return Err(format!("slots={slots} is more than max_slots={most}"));
    }
    if !(is_name(address) || is_ipv6(address)) || !user.is_none_or(is_name) {
        return Err(format!("{} is not a host name or an IP address", quoted(first)));
    }
    let name = user.map_or_else(|| address.to_owned(), |user| format!("{user}@{address}"));
    Ok(Host { name, slots: slots.or(max_slots).unwrap_or(default_slots) })
}

/// An IPv6 address has a count after it only if it is in brackets.
fn split_count(place: &str) -> (&str, Option<&str>) {
    match place.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, "")) => (address, None),
        Some((address, rest)) if rest.starts_with(':') => (address, Some(&rest[1..])),
        _ => match place.split_once(':') {
            Some((address, count)) if !count.contains(':') => (address, Some(count)),
            _ => (place, None),
        },
    }
}

fn number(text: &str, word: &str) -> Result<usize, String> {
    text.parse().map_err(|_| format!("{} is not a number", quoted(if word.contains('=') { word } else { text })))
}

/// Names end up on the command lines of ssh and mpirun, where nothing else is safe.
pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= 254
        && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, "none"));
    address.parse::<Ipv6Addr>().is_ok() && is_name(zone)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::fuzzing::{damage, seeded};

    const FORMATS: [Format; 4] = [Format::OpenMpi, Format::Mpich, Format::Intel, Format::Discovery];

    fn parsed(text: &str) -> String {
        parse(text).map_or_else(|error| error.to_string(), |hosts| format(&hosts, Format::Mpich).replace('\n', " "))
    }

    #[test]
    fn every_dialect_is_read_as_people_type_it() {
        for text in [
            "a slots=2\nb slots=4\n",
            "a:2\nb:4",
            "\u{feff}# two hosts\r\n\r\n  a\tslots=2  # the old one\r\nb Slots = 4 max_slots=8\r\n",
            "a: 2\rb max-slots=4\r",
            "a\nb:3 binding=user:0,1 ifhn=b-ib\nhead slots=0\nA\nb\n",
            "a\u{a0}cpu=2\nb count=4",
        ] {
            assert_eq!(parsed(text), "a:2 b:4 ", "{text:?}");
        }
        assert_eq!(
            parsed("fd00::1:4\n[fd00::2]:4\nfd00::3 slots=2\nme@[fe80::1%eth0]\nc user=you"),
            "[fd00::1:4]:1 [fd00::2]:4 [fd00::3]:2 me@[fe80::1%eth0]:1 you@c:1 "
        );
        assert_eq!(parse_list("a:2, b,a,").unwrap(), [Host::new("a", 3), Host::new("b", 1)]);
    }

    #[test]
    fn a_discovery_script_may_repeat_itself_or_print_nothing() {
        for text in ["a\nb:4\n", "\u{feff}a\r\n\r\n b:4 \r\nA\nb:4\n# spare\nc:0", "a:2,b:4,\n", "a slots=2\nb slots=4"]
        {
            assert_eq!(parse_discovered(text, 2).unwrap(), [Host::new("a", 2), Host::new("b", 4)], "{text:?}");
        }
        assert_eq!(parse_discovered("\n", 1).unwrap(), []);
        assert_eq!(parse_discovered("a:2 binding=user:0,1", 1).unwrap(), [Host::new("a", 2)]);
        let error = parse_discovered("a\nNo resources found", 1).unwrap_err().to_string();
        assert_eq!(error, "line 2: \"resources\" is not understood; write HOST slots=N or HOST:N");
    }

    #[test]
    fn a_bad_line_is_reported_with_its_number() {
        for (line, problem) in [
            ("b slots=two", "\"slots=two\" is not a number"),
            ("b:-1", "\"-1\" is not a number"),
            ("b 4", "\"4\" is not understood; write HOST slots=N or HOST:N"),
            ("b slot=4", "\"slot=4\" is not understood; write HOST slots=N or HOST:N"),
            ("b:2 slots=4", "\"b:2\" has its slots twice"),
            ("b slots=4 max_slots=2", "slots=4 is more than max_slots=2"),
            ("-oProxyCommand=x", "\"-oProxyCommand=x\" is not a host name or an IP address"),
            ("-x@b", "\"-x@b\" is not a host name or an IP address"),
            ("$(reboot)", "\"$(reboot)\" is not a host name or an IP address"),
            ("b:2:3", "\"b:2:3\" is not a host name or an IP address"),
        ] {
            assert_eq!(parsed(&format!("a\r\n\r\n# note\r\n{line}")), format!("line 4: {problem}"));
        }
        assert_eq!(parsed("# nothing\n"), "it names no host with a slot");
        assert_eq!(parsed("a:1\nb:18446744073709551615"), "the hosts have more slots than the limit of 65536");
    }

    #[rustfmt::skip]
    const WORDS: &[&str] = &[
        "a", "A", "::1", "0", "1", "65536", "18446744073709551615", "99999999999999999999", " slots=", " max_slots=",
        " user=", "[", "]", ":", "@", "=", "#", "%", ",", " ", "\n", "\r", "\0", "\x1b", "\u{feff}", "é", ";", "$", "-",
    ];

    /// Each reader gives a short, printable error, or hosts that are safe on a command line and can be written.
    fn check(text: &str) {
        for outcome in [parse(text), parse_list(text), parse_discovered(text, 2)] {
            let hosts = outcome.unwrap_or_else(|error| {
                let message = error.to_string();
                assert!(message.len() < 1000 && !message.contains(char::is_control), "{message:?}");
                Vec::new()
            });
            for Host { name, .. } in &hosts {
                let is_safe = |c: char| c.is_ascii_alphanumeric() || "._-:%@".contains(c);
                assert!(name.chars().all(is_safe) && !name.starts_with('-') && !name.contains("@-"), "{name:?}");
            }
            for dialect in FORMATS {
                assert_eq!(parse(&format(&hosts, dialect)).unwrap_or_default(), hosts);
            }
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn what_is_written_is_read_back(
            hosts in prop::collection::btree_map("(me@)?([a-z0-9][a-z0-9.-]{0,9}|fd00::[1-9]{1,4})", 1..99_usize, 1..9)
        ) {
            let hosts: Vec<_> = hosts.into_iter().map(|(name, slots)| Host::new(name, slots)).collect();
            for dialect in FORMATS {
                let text = format(&hosts, dialect);
                prop_assert_eq!(&parse(&text).unwrap(), &hosts);
                prop_assert_eq!(&parse_list(&text.replace('\n', ",")).unwrap(), &hosts);
                prop_assert_eq!(&parse_discovered(&text, 99).unwrap(), &hosts);
            }
        }

        #[test]
        fn any_text_gives_safe_hosts_or_an_error(words in vec(select(WORDS), 0..12), noise in ".{0,40}") {
            check(&words.concat());
            check(&noise);
        }

        #[test]
        fn so_does_a_damaged_hostfile(damage in damage(WORDS)) {
            for text in ["a slots=2 max_slots=4 user=me\n", "me@[fe80::1%eth0]:2\n", "a:2,b:3", "a:3 binding=user:0,1\nb"] {
                check(&damage.done_to(text));
            }
        }
    }
}
