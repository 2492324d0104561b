//! A host's `port=`, on each way to ssh. The ssh of these tests notes where it was sent, and runs the command here.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

/// As in the real one, the first port counts. Two daemons of Open MPI on one host need a folder each.
const SSH: &str = r#"#!/bin/sh
while getopts xTp:o: flag; do [ $flag != p ] || port=${port:-$OPTARG}; done
shift $((OPTIND - 1))
echo "$1 $port" >>"$0.log"
unset SIRTAKI_TOKEN
export TMPDIR=$(mktemp -d "$0.XXXXXX")
shift
exec sh -c "$*"
"#;

/// Runs `script` on `hosts`, and gives the hosts and ports that ssh saw.
fn reached(flags: &str, hosts: &str, script: &str) -> BTreeSet<String> {
    let folder = tempfile::tempdir().unwrap();
    let [ssh, log, file] = ["ssh", "ssh.log", "hosts"].map(|name| folder.path().join(name));
    // A file that this process has had open for writing may still be so in the child of another test.
    command("sh", "-c", &[r#"cat >"$0""#, ssh.to_str().unwrap()]).run_with(SSH).success();
    fs::set_permissions(&ssh, PermissionsExt::from_mode(0o755)).unwrap();
    fs::write(&file, hosts).unwrap();
    let mut launcher = sirtaki(&format!("run -p 7 --interface lo {flags}"), &["sh", "-c", script]);
    launcher.current_dir(folder.path()).env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()));
    launcher.run().success();
    fs::read_to_string(log).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn each_host_is_reached_at_its_own_port() {
    let hosts = "localhost port=2222\nlocalhost port=2223\nme@::1 port=2224\nme@127.0.0.9\n";
    let expected = ["localhost 2222", "localhost 2223", "me@::1 2224", "me@127.0.0.9 7"].map(String::from).into();
    let wait_for_all = "until [ $(wc -l <ssh.log) -ge 4 ]; do sleep 0.05; done";
    for flags in ["--hostfile hosts", "--hostfile hosts --min-np 4", "--host-discovery-script cat<hosts -np 4"] {
        assert_eq!(reached(flags, hosts, wait_for_all), expected, "{flags}");
    }
}

#[test]
fn so_it_is_through_each_mpirun() {
    let hosts = "203.0.113.201 port=2222\n203.0.113.202\nme@203.0.113.203 port=2223\n";
    let expected = ["203.0.113.201 2222", "203.0.113.202 7", "me@203.0.113.203 2223"].map(String::from).into();
    // With flags of the user's, the launcher does not try the hosts before MPICH does.
    for mpirun in ["mpirun.openmpi", "mpirun.mpich --mpi-args -l"] {
        let flags = format!("--hostfile hosts --mpi --mpirun {mpirun}");
        assert_eq!(reached(&flags, hosts, r#"[ "$PMI_RANK" != 0 ] || cat"#), expected, "{mpirun}");
    }
}

#[test]
fn the_token_goes_through_ssh_and_not_through_mpirun() {
    // All ranks have one token. The parent of the first is mpirun or its child, and has none that it could send.
    let script = r#"[ "$PMI_RANK" != 0 ] || cat
        echo "$SIRTAKI_TOKEN" >>tokens; until [ $(wc -l <tokens) = 2 ]; do sleep 0.05; done
        [ ${#SIRTAKI_TOKEN} = 64 ] && [ "$(uniq tokens)" = "$SIRTAKI_TOKEN" ] &&
        [ "$(grep -zc "=$SIRTAKI_TOKEN" /proc/$PPID/environ)" = $RANK ]"#;
    for mpirun in ["mpirun.openmpi", "mpirun.mpich --mpi-args -l"] {
        let flags = format!("--hostfile hosts --mpi --mpirun {mpirun}");
        assert_eq!(reached(&flags, "localhost\n203.0.113.202\n", script).len(), 1, "{mpirun}");
    }
}

#[test]
fn a_port_that_cannot_be_used_is_an_error() {
    let mpi = "--interface lo --mpi --mpirun mpirun.openmpi";
    for (flags, hosts, cause) in [
        ("--via kubectl", "a port=22", "a has port=22, which is for ssh, not kubectl"),
        (mpi, "localhost port=22", "cannot use port=22 for localhost, since it starts this host's ranks without ssh"),
        (mpi, "a\na port=22", "cannot use port=22 for a, since it takes all ports of an address for one host"),
        (&format!("{mpi} --mpi-args --mca --mpi-args plm_rsh_agent"), "a port=22", "plm_rsh_agent in --mpi-args"),
    ] {
        sirtaki(&format!("run --dry-run --hostfile - {flags} true"), &[]).run_with(hosts).fails_with(&[cause]);
    }
}
