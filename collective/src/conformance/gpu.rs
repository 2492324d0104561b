//! The suite on device memory. Ranks are processes on one GPU, which NCCL takes for hosts if their ids differ.

use super::processes::{Process, command, role, say};
use super::suite;
use crate::{Config, Rendezvous, World};

/// Each rank's host is a digit of `hosts`.
fn conforms(hosts: &str, settings: &[&str], is_one_gpu_to_nccl: bool) {
    if role().is_some() {
        let config = Config::from_env().unwrap();
        suite::run(Config { segment_bytes: 1 << 10, fusion_bytes: 16 << 10, ..config.clone() }, true);
        suite::run_large(config.clone(), true);
        suite::run_beside_joined_on_device(&World::new(config).unwrap());
        return say("conforms");
    }
    let rendezvous = Rendezvous::bind(([127, 0, 0, 1], 0).into(), hosts.len()).unwrap();
    let start = |(rank, host): (usize, char)| {
        let mut command = command(&[settings, &["NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]].concat(), "");
        command.envs(rendezvous.variables(rank)).env("SIRTAKI_HOST_ID", host.to_string());
        Process::start(command.envs((!is_one_gpu_to_nccl).then(|| ("NCCL_HOSTID", format!("rank{rank}")))))
    };
    for mut rank in hosts.chars().enumerate().map(start).collect::<Vec<_>>() {
        assert!(rank.line() == "conforms" && rank.succeeds());
    }
}

macro_rules! cases {
    ($($name:ident: $hosts:literal, $settings:expr, $is_one_gpu_to_nccl:literal;)*) => {$(
        #[test]
        #[ignore = "needs a GPU: make test-gpu"]
        fn $name() {
            conforms($hosts, &$settings, $is_one_gpu_to_nccl);
        }
    )*};
}

cases! {
    one_rank: "0", [], true;
    two_ranks_over_nccl: "00", ["SIRTAKI_GPU_TRANSPORT=nccl"], false;
    four_ranks_over_nccl: "0000", ["SIRTAKI_GPU_TRANSPORT=nccl"], false;
    two_ranks_that_share_a_gpu_are_staged: "00", ["SIRTAKI_NCCL_LIBRARY=/not/needed"], true;
    four_ranks_on_unequal_hosts_are_staged: "0100", [], true;
    hierarchical_over_nccl_on_unequal_hosts: "0100", ["SIRTAKI_GPU_TRANSPORT=nccl", "SIRTAKI_ALGORITHM=hierarchical"], false;
    hierarchical_with_staging_between_hosts: "0101", ["SIRTAKI_GPU_TRANSPORT=nccl+host"], false;
}
