//! `sirtaki submit --dry-run`, which needs no cluster.

mod support;

use serde_json::{Value, json};
use support::*;

fn objects(flags: &str, rest: &[&str]) -> Vec<Value> {
    serde_saphyr::from_multiple(&sirtaki(&format!("submit --dry-run {flags}"), rest).run().success()).unwrap()
}

#[test]
fn workers_with_several_gpus_each_start_a_part_of_the_ranks() {
    let flags = "train -n ml --image i --workers 2 --gpus 4 --memory 8Gi --data d --volume d:/also -- python train.py";
    let [job, secret, service] = objects(flags, &[]).try_into().unwrap();
    assert_eq!([&job["metadata"]["namespace"], &service["spec"]["clusterIP"]], ["ml", "None"]);
    assert_eq!(secret["stringData"]["token"].as_str().unwrap().len(), 64);
    let pod = &job["spec"]["template"]["spec"];
    let command = ["sirtaki", "run", "-np", "8", "--part", "$(JOB_COMPLETION_INDEX)/2", "--", "python", "train.py"];
    assert_eq!(pod["containers"][0]["command"], json!(command));
    assert_eq!(pod["containers"][0]["resources"], json!({"limits": {"memory": "8Gi", "nvidia.com/gpu": "4"}}));
    let counts = [&pod["volumes"], &pod["containers"][0]["volumeMounts"]].map(|list| list.as_array().unwrap().len());
    assert_eq!(counts, [2, 3]);
}

#[test]
fn what_a_cluster_would_accept_and_fail_on_is_refused() {
    let long = "a".repeat(54);
    for (flags, cause) in [
        ("1.pi", "start with a letter"),
        ("Train", "lower-case"),
        (&format!("{long} --kind mpijob --workers 11"), "-worker-10 would have more than 63"),
        ("a --workers 0", "at least 1"),
        ("a --workers=-2", "-2"),
        ("a --workers 9000 --gpus 8", "over 65536 ranks"),
        ("a --slots 0", "from 1 to 1024 ranks"),
        ("a --memory 1GB", "such as 512Mi"),
        ("a --memory 512m", "such as 512Mi"),
        ("a --kind mpijob --user 0", "cannot run as root"),
        ("a --gpus 4 --resource nvidia.com/gpu=1", "use --cpu, --memory or --gpus"),
        ("a --cpu 0", "above 0"),
        ("a --volume c:relative", "must start with /"),
        ("a --data c --volume d:/data/", "the mount path /data is used twice"),
        ("a -e A=1 --secret-env s:A", "the variable A is used twice"),
        ("a -e SIRTAKI_TOKEN=x", "SIRTAKI_TOKEN is set by the job itself"),
        ("a --label sirtaki/job=b", "is set by the job itself"),
    ] {
        sirtaki(&format!("submit --dry-run --image i {flags} -- true"), &[]).run().fails_with(&[cause]);
    }
    assert_eq!(objects(&format!("{long} --kind mpijob --workers 10 --image i -- true"), &[]).len(), 1);
}
