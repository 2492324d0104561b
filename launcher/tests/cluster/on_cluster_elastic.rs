//! Jobs with a master.

use crate::namespace::*;
use crate::support::*;

const TRAIN: &str = "fashion-mnist --data /s3/fashion-mnist";

#[test]
#[ignore = "needs the test cluster"]
fn a_job_outlives_a_worker_grows_and_resumes_under_a_new_master() {
    let ns = Namespace::new("elastic");
    let files = ns.writable_claim("files");
    // The first master's workers cannot finish, however slow this test is.
    let set_epochs = |epochs: &str| std::fs::write(files.path().join("epochs"), epochs).unwrap();
    set_epochs("100000\n");
    let submit =
        format!("submit mnist {IMAGE} --min-workers 1 --workers 2 --max-workers 3 --checkpoints files -- sh -c");
    let script = format!("read n </checkpoints/epochs; exec {TRAIN} --epochs $n --steps 80 --checkpoint-every 20");
    ns.submitter(&submit).arg(script).run().success();
    ns.wait_for_status("mnist", "size 2");
    ns.wait_for_status("mnist", ", checkpoint ");

    let may = |account: &str, right: &str| {
        ns.tool("kubectl", &format!("auth can-i {right} --as system:serviceaccount:elastic:{account}")).run().out
            == "yes\n"
    };
    let rights = ["patch jobs/mnist", "patch jobs/other", "get secrets/mnist-token"];
    assert_eq!(rights.map(|right| may("mnist-master", right)), [true, false, false]);
    assert!(!ns.kubectl("get pods -l sirtaki/role=worker -o yaml").contains("serviceAccountToken"));

    // Without --force, this takes only pods that have a controller.
    ns.kubectl("drain node1 --dry-run=server --delete-emptydir-data --pod-selector sirtaki/job=mnist,sirtaki/index");
    ns.kubectl("delete pod mnist-worker-0-1x1");
    ns.wait_for_status("mnist", "mnist-worker-0-1x3: Running, rank 1");
    ns.submitter("scale mnist 4").run().fails_with(&["takes from 1 to 3 workers, not 4"]);
    ns.submitter("scale mnist 3").run().success();
    ns.wait_for_status("mnist", "size 3");
    let log = ns.submitter("logs mnist --role master").run().success();
    assert!(log.contains("mnist-worker-0-1x1 has left"), "{log}");
    ns.submitter("scale mnist 1").run().success();
    ns.wait_for_status("mnist", "mnist-worker-2-1x4: Completed");

    set_epochs("1\n");
    ns.kubectl("delete pod -l sirtaki/role=master");
    let output = ns.submitter("logs -f mnist").run().success();
    assert!(output.contains("master 2 of the job mnist") && output.contains("resum"), "{output}");
    assert_eq!(output.matches("made the pod").count(), 1, "{output}");
    assert_trained(&ns.submitter("logs mnist --worker 0").run().success());
    ns.submitter("scale mnist 2").run().fails_with(&["has ended"]);
    ns.submitter("delete mnist").run().success();
    assert_eq!(ns.leftovers(), "");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_pod_has_a_worker_in_each_slot_and_one_with_no_node_holds_nothing_up() {
    let ns = Namespace::new("slots");
    let room_for_one = r#"{"status":{"capacity":{"example.com/card":"1"}}}"#;
    ns.kubectl(&format!("patch node node1 --subresource status -p {room_for_one}"));
    let flags = "--max-workers 2 --slots 2 --resource example.com/card=1";
    let output = ns.submitter(&format!("submit pair {IMAGE} {flags} -f -- {TRAIN} --epochs 1 --steps 80")).run();
    assert!(output.err.contains("without --checkpoints"), "{output:?}");
    assert!(output.out.contains("has size 2"), "{output:?}");
    assert_trained(&output.success());
    let status = ns.submitter("status pair").run().success();
    assert!(status.starts_with("pair: Succeeded\n  generation "), "{status}");
}

#[test]
#[ignore = "needs the test cluster"]
fn an_error_in_the_program_is_not_retried() {
    let ns = Namespace::new("error");
    let mut submit = ns.submitter(&format!("submit bad {IMAGE} --min-workers 1 --dry-run -- sh -c"));
    let yaml = submit.args([r#"printf '<%s>' "$@"; exit 3"#, "sh"]).args(AWKWARD).run().success();
    ns.tool("kubectl", "apply -f -").run_with(yaml).success();
    let failed = ns.submitter("logs -f bad").run().fails_with(&["bad: Failed", "exited with status 3"]);
    assert_eq!(failed.out.matches(&bracketed(&AWKWARD)).count(), 1, "{failed:?}");
    assert_eq!(ns.kubectl("get pods -o name").lines().count(), 2);
    command(SIRTAKI, "delete bad -n error", &[]).run().success();
    assert_eq!(ns.leftovers(), "");
}
