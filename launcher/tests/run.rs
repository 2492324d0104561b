//! `sirtaki run`, with shell scripts as ranks.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

fn sirtaki(arguments: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sirtaki"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn start(ranks: usize, script: &str) -> Child {
    sirtaki(&["run", "-np", &ranks.to_string(), "--", "sh", "-c", script])
}

fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_so() {
        assert!(Instant::now() < deadline, "still not so: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The exit code, the sorted lines of standard output, and standard error.
fn finish(mut launcher: Child) -> (Option<i32>, Vec<String>, String) {
    eventually("the launcher has ended", || launcher.try_wait().unwrap().is_some());
    let Output { status, stdout, stderr } = launcher.wait_with_output().unwrap();
    let mut lines: Vec<_> = String::from_utf8(stdout).unwrap().lines().map(str::to_owned).collect();
    lines.sort();
    (status.code(), lines, String::from_utf8(stderr).unwrap())
}

/// The last word of each of the first lines.
fn first_words(launcher: &mut Child, count: usize) -> Vec<String> {
    let lines = BufReader::with_capacity(1, launcher.stdout.as_mut().unwrap()).lines().take(count);
    lines.map(|line| line.unwrap().rsplit(' ').next().unwrap().to_owned()).collect()
}

/// The state letter of a process; a zombie's if it is gone.
fn state(pid: &str) -> char {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next()).unwrap_or('Z')
}

#[test]
fn output_is_prefixed_by_rank_and_input_goes_to_rank_zero() {
    let mut launcher = start(3, r#"echo "of $SIRTAKI_SIZE, read '$(cat)'"; printf "end $SIRTAKI_RANK" >&2"#);
    launcher.stdin.take().unwrap().write_all(b"hello").unwrap();
    let (code, lines, errors) = finish(launcher);
    assert_eq!(code, Some(0));
    assert_eq!(lines, ["[0] of 3, read 'hello'", "[1] of 3, read ''", "[2] of 3, read ''"]);
    assert!(errors.contains("[2] end 2\n"), "{errors}");
}

#[test]
fn arguments_arrive_as_they_were_given() {
    for count in [&["-np", "1"][..], &["-np=1"], &["-n", "1"], &["--num-proc", "1"]] {
        let command = ["printf", "<%s>", "-np", "two words", "$HOME", "--", "--help", ""];
        let (code, lines, _) = finish(sirtaki(&[&["run"], count, &command].concat()));
        assert_eq!((code, lines), (Some(0), vec!["[0] <-np><two words><$HOME><--><--help><>".to_owned()]));
    }
}

#[test]
fn the_first_failure_ends_the_rest_and_gives_the_status() {
    let (code, _, errors) = finish(start(3, r#"[ "$SIRTAKI_RANK" = 1 ] && exit 7; sleep 600"#));
    assert_eq!((code, errors.as_str()), (Some(7), "sirtaki: rank 1 exited with status 7\n"));
    let (code, _, errors) = finish(start(2, r#"[ "$SIRTAKI_RANK" = 0 ] && kill -KILL $$; kill -STOP $$"#));
    assert_eq!((code, errors.as_str()), (Some(137), "sirtaki: rank 0 was killed by SIGKILL\n"));
}

#[test]
fn bad_invocations_say_what_is_wrong() {
    let (code, _, errors) = finish(sirtaki(&["run", "-np", "2", "/no/such/program"]));
    assert!(code == Some(127) && errors.contains(r#"could not start "/no/such/program""#), "{errors}");
    for count in ["0", "two", "5000"] {
        let (code, _, errors) = finish(sirtaki(&["run", "-np", count, "true"]));
        assert!(code == Some(2) && errors.contains(count), "{errors}");
    }
}

#[test]
fn signals_are_passed_on() {
    let mut launcher = start(
        2,
        "trap 'echo usr1' USR1; trap 'echo term; exit' TERM; echo ready; while :; do read _ </dev/null; done; ",
    );
    first_words(&mut launcher, 2);
    kill_process(Pid::from_child(&launcher), Signal::USR1).unwrap();
    assert_eq!(first_words(&mut launcher, 2), ["usr1", "usr1"]);
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    assert_eq!(finish(launcher).1, ["[0] term", "[1] term"]);
}

#[test]
fn suspending_the_launcher_suspends_the_ranks() {
    let mut launcher = start(1, "echo $$; exec sleep 600");
    let (rank, own) = (first_words(&mut launcher, 1).remove(0), launcher.id().to_string());
    kill_process(Pid::from_child(&launcher), Signal::TSTP).unwrap();
    eventually("both are stopped", || state(&rank) == 'T' && state(&own) == 'T');
    kill_process(Pid::from_child(&launcher), Signal::CONT).unwrap();
    eventually("the rank runs", || state(&rank) == 'S');
    kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    assert_eq!(finish(launcher).0, Some(143));
}

#[test]
fn nothing_outlives_the_launcher_even_when_it_is_killed() {
    for (ending, signal) in [("wait", Some(Signal::KILL)), ("exit", None)] {
        let mut launcher = start(2, &format!("trap '' TERM HUP; sleep 600 & echo $!; echo $$; {ending}"));
        let pids = first_words(&mut launcher, 4);
        signal.into_iter().for_each(|signal| kill_process(Pid::from_child(&launcher), signal).unwrap());
        finish(launcher);
        eventually("the ranks and their children are gone", || pids.iter().all(|pid| state(pid) == 'Z'));
    }
}
