//! The timeline, its summary, and the last operations after a failure.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;
use sirtaki::{Communicator, Compression, Config, ErrorKind, Op, Rendezvous, World};

use crate::processes::{self, Process, role, say};
use crate::threads::{self, DEADLINE};
use crate::{assert_fails, matches};

#[derive(Debug)]
struct Span {
    rank: usize,
    /// Its track's title, and its name.
    what: String,
    start: f64,
    end: f64,
}

/// Checks that the spans of each track nest, as Perfetto needs. `None` if the file is not whole.
fn spans(path: &Path) -> Option<Vec<Span>> {
    let events: Vec<Value> = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    let track = |event: &Value| (event["pid"].as_u64().unwrap(), event["tid"].as_u64().unwrap());
    let names = events.iter().filter(|event| event["name"] == "thread_name");
    let titles: BTreeMap<_, _> = names.map(|it| (track(it), it["args"]["name"].as_str().unwrap())).collect();
    let mut tracks = BTreeMap::<_, Vec<Span>>::new();
    for event in events.iter().filter(|event| event["ph"] == "X") {
        let (what, start) = (format!("{}: {}", titles[&track(event)], event["name"].as_str()?), event["ts"].as_f64()?);
        let span = Span { rank: track(event).0 as usize - 1, what, start, end: start + event["dur"].as_f64()? };
        tracks.entry(track(event)).or_default().push(span);
    }
    for (one, other) in
        tracks.values().flat_map(|all| all.iter().flat_map(move |one| all.iter().map(move |it| (one, it))))
    {
        assert!(
            !(one.start < other.start && other.start + 0.01 < one.end && one.end + 0.01 < other.end),
            "{one:?} {other:?}"
        );
    }
    Some(tracks.into_values().flatten().collect())
}

/// Three ranks, whose standard error goes to `folder/log`.
fn launch(folder: &Path, role: &str, variables: &[(&str, &str)]) -> (Rendezvous, Vec<Process>) {
    let rendezvous = Rendezvous::bind(([127, 0, 0, 1], 0).into(), 3).unwrap();
    let start = |rank| {
        let (mut command, log) = (processes::command(&[], role), File::options().append(true).create(true).clone());
        command.envs(rendezvous.variables(rank)).envs(variables.to_vec()).current_dir(folder);
        Process::start(command.stderr(log.open(folder.join("log")).unwrap()))
    };
    let ranks = (0..3).map(start).collect();
    (rendezvous, ranks)
}

#[track_caller]
fn assert_logged(folder: &Path, pattern: &str) {
    let log = fs::read_to_string(folder.join("log")).unwrap();
    assert!(matches(&log, pattern) && log.matches("sirtaki: the").count() == 1, "{log}");
}

#[test]
fn one_file_has_every_phase_of_every_tensor_on_every_rank() {
    const NAME: &str = "a \"quoted\"\n\\ é";
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("timeline.json");
    threads::run(3, Config::default(), move |rank, mut config| {
        config.host_id = Some((rank / 2).to_string());
        let world = World::new(config).unwrap();
        let sum = |name| world.allreduce(name, vec![1f32; 5000], Op::Sum.compression(Compression::F16)).unwrap();
        sum("unseen").wait().unwrap();
        for round in ["first", "second"] {
            world.start_timeline(&path).unwrap();
            assert_fails(world.start_timeline(&path), ErrorKind::Misuse, "on already");
            [round, NAME, "", "", ""].map(sum).into_iter().for_each(|pending| drop(pending.wait().unwrap()));
            world.stop_timeline();
            let Some(spans) = (rank == 0).then(|| spans(&path).unwrap()) else { continue };
            let of = |rank, what: &str| {
                spans.iter().filter(|it| it.rank == rank && matches(&it.what, what)).collect::<Vec<_>>()
            };
            for rank in 0..3 {
                for (title, count) in
                    [(format!("allreduce {round:?}"), 1), (format!("{NAME:?}"), 1), ("unnamed".into(), 3)]
                {
                    assert_eq!(of(rank, &format!("{title}*: negotiate")).len(), count, "{spans:?}");
                    assert!(of(rank, &format!("{title}*: transfer")).len() >= count, "{spans:?}");
                }
                assert!(
                    ["fuse", "batch", "pack", "unpack"]
                        .iter()
                        .all(|it| !of(rank, &format!("thread*: {it}")).is_empty())
                );
                let (submitted, moved) =
                    (of(rank, &format!("{round}*negotiate"))[0], of(0, &format!("{round}*transfer"))[0]);
                assert!(submitted.start < moved.start && of(rank, "unseen").is_empty());
            }
        }
    });
}

#[test]
fn the_summary_names_the_rank_that_the_others_waited_for() {
    if let Some(role) = role() {
        let (mut comm, world) = match role.as_str() {
            "calls" => (Communicator::from_env().ok(), None),
            _ => (None, sirtaki::init().ok()),
        };
        let rank = Config::from_env().unwrap().rank.unwrap();
        for _ in 0..5 {
            std::thread::sleep(Duration::from_millis(if rank == 1 { 100 } else { 0 }));
            comm.as_mut().map_or_else(|| world.as_ref().unwrap().barrier(), Communicator::barrier).unwrap();
        }
        return;
    }
    for role in ["calls", "operations"] {
        let folder = tempfile::tempdir().unwrap();
        let (_rendezvous, mut ranks) = launch(folder.path(), role, &[("SIRTAKI_TIMELINE", "trace.json")]);
        assert!(ranks.iter_mut().all(Process::succeeds));
        assert_logged(folder.path(), "the timeline is in trace.json*had 5 operations*waited most for rank 1: its");
    }
}

#[test]
fn the_file_is_whole_after_all_ranks_are_killed() {
    if role().is_some() {
        let world = sirtaki::init().unwrap();
        world.allreduce("last", [1], Op::Sum).unwrap().wait().unwrap();
        return processes::wait_for_test();
    }
    let (folder, start) = (tempfile::tempdir().unwrap(), Instant::now());
    let (_rendezvous, ranks) = launch(folder.path(), "rank", &[("SIRTAKI_TIMELINE", "trace.json")]);
    let transfers =
        || Some(spans(&folder.path().join("trace.json"))?.iter().filter(|it| it.what.ends_with("transfer")).count());
    while transfers() != Some(3) {
        assert!(start.elapsed() < DEADLINE);
        std::thread::sleep(Duration::from_millis(20));
    }
    drop(ranks);
    assert_eq!(transfers(), Some(3));
}

#[test]
fn a_file_that_cannot_be_written_is_an_error() {
    let config = crate::config(|config| config.timeline = Some("/absent/trace.json".into()));
    assert_fails(World::new(config), ErrorKind::Config, "could not write the timeline /absent/trace");
}

#[test]
fn after_a_stall_the_ranks_last_operations_are_shown_once() {
    if role().is_some() {
        let world = sirtaki::init().unwrap();
        world.allreduce("both", [1], Op::Sum).unwrap().wait().unwrap();
        if role().unwrap() == "joins" && world.rank() == 0 {
            return drop(world.join());
        }
        let name = if world.rank() == 2 { "odd" } else { "even" };
        return assert_fails(world.allreduce(name, [1], Op::Sum).unwrap().wait(), ErrorKind::Stalled, "");
    }
    let folder = tempfile::tempdir().unwrap();
    let (_rendezvous, mut ranks) = launch(folder.path(), "rank", &[("SIRTAKI_STALL_TIMEOUT", "500ms")]);
    assert!(ranks.iter_mut().all(Process::succeeds));
    let rows = r#"1 allreduce "both" * 1 allreduce "both"*2 allreduce "even" * 2 allreduce "odd""#;
    assert_logged(folder.path(), &format!("the last operations of all ranks:*ranks 0-1 (*rank 2 (*{rows}"));

    let folder = tempfile::tempdir().unwrap();
    let (_rendezvous, mut ranks) = launch(folder.path(), "joins", &[("SIRTAKI_STALL_TIMEOUT", "500ms")]);
    assert!(ranks.iter_mut().all(Process::succeeds));
    assert_logged(folder.path(), r#"2 join * 2 allreduce "even" * 2 allreduce "odd""#);
}

#[test]
fn a_lost_ranks_last_operations_are_shown_as_its_neighbours_heard_them() {
    if role().is_some() {
        let mut comm = Communicator::from_env().unwrap();
        comm.allreduce(&mut [1; 7], Op::Sum).unwrap();
        if comm.rank() == 0 {
            // Time for a few heartbeats.
            std::thread::sleep(Duration::from_secs(2));
            say("ready");
            return processes::wait_for_test();
        }
        return assert_fails(comm.barrier(), ErrorKind::PeerLost, "rank 0");
    }
    let folder = tempfile::tempdir().unwrap();
    let (_rendezvous, mut ranks) = launch(folder.path(), "rank", &[]);
    ranks[0].line();
    ranks[0].signal(Signal::KILL);
    assert!(ranks[1..].iter_mut().all(Process::succeeds));
    assert_logged(
        folder.path(),
        "of all ranks:*rank 0 (*when last heard*ranks 1-2*1 allreduce of 7 * 1 allreduce of 7*2 barrier",
    );
}
