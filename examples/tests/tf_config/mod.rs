//! Parameter-server training with every kind of task that `TF_CONFIG` has.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use super::{PROGRAM, accuracy};

#[test]
fn parameter_servers_pass_81_percent_by_step_250_and_then_end() {
    // On an address of their own, nobody takes the ports before the servers do.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let listeners = [(); 2].map(|()| TcpListener::bind(format!("127.{}.{b}.{c}:0", a + 128)).unwrap());
    let servers = listeners.map(|listener| listener.local_addr().unwrap().to_string());
    let cluster = format!(r#"{{"ps":{servers:?},"chief":["c:1"],"worker":["w:1"],"evaluator":["e:1"]}}"#);
    let start = |(kind, index): (&str, usize)| {
        let mut command = Command::new("timeout");
        match kind {
            "ps" => command.arg("300").arg(Path::new(PROGRAM).with_file_name("sirtaki")).args(["server", "--epochs=1"]),
            _ => command.args(["300", PROGRAM, "--strategy=parameter-server", "--steps=300"]),
        };
        command.env("TF_CONFIG", format!(r#"{{"cluster":{cluster},"task":{{"type":"{kind}","index":{index}}}}}"#));
        command.env("SIRTAKI_TOKEN", &cluster).stdout(Stdio::piped()).spawn().unwrap()
    };
    let tasks = [("ps", 0), ("ps", 1), ("evaluator", 0), ("chief", 0), ("worker", 0)].map(start);
    let [leader, _, evaluator, chief, worker] = tasks.map(|task| task.wait_with_output().unwrap()).map(|output| {
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    });

    let evaluations: Vec<_> = leader.lines().filter_map(|line| line.split_once(": accuracy ")).collect();
    assert!(evaluations.iter().map(|it| it.0).eq((1..=6).map(|i| format!("step {}", 50 * i))), "{leader}");
    assert!(evaluations[4].1[..6].parse::<f64>().unwrap() > 0.81, "{leader}");
    assert!(accuracy(&chief) > 81.0 && !worker.contains("accuracy") && evaluator.is_empty());
    assert!((chief + &worker).contains(": loss "));
}
