//! A namespace of the test cluster for one test, where only pods that meet the restricted security standard may run.

use std::path::Path;
use std::process::Command;
use std::sync::Once;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub const IMAGE: &str = "--image localhost/sirtaki:1 --pull-policy Never";

pub struct Namespace {
    pub name: &'static str,
    pub folder: TempDir,
}

impl Namespace {
    /// It has a service account for each role of `k8s/rbac.yaml`.
    pub fn new(name: &'static str) -> Self {
        static IMPORT: Once = Once::new();
        assert!(Path::new("/run/sirtaki-cluster").exists(), "this is not the test cluster; run `make test-cluster`");
        IMPORT.call_once(|| {
            let script = in_repository("launcher/tests/cluster/image.sh");
            command("bash", "", &[&script, sibling("").to_str().unwrap()]).run().success();
        });
        let namespace = Self { name, folder: tempfile::tempdir().unwrap() };
        namespace.kubectl(&format!("create namespace {name}"));
        let standard = ["enforce", "warn"].map(|mode| format!("pod-security.kubernetes.io/{mode}=restricted"));
        namespace.kubectl(&format!("label namespace {name} {}", standard.join(" ")));
        for file in ["k8s/rbac.yaml", "k8s/network-policy.yaml"] {
            namespace.tool("kubectl", "apply -f").arg(in_repository(file)).run().success();
        }
        for role in ["hostfile", "launcher", "submitter"] {
            namespace.kubectl(&format!("create serviceaccount {role}"));
            namespace
                .kubectl(&format!("create rolebinding {role} --role sirtaki-{role} --serviceaccount {name}:{role}"));
            let mut config: Value = serde_json::from_str(&namespace.kubectl("config view --raw -o json")).unwrap();
            config["users"][0]["user"] = json!({"token": namespace.kubectl(&format!("create token {role}")).trim()});
            config["contexts"][0]["context"]["namespace"] = name.into();
            std::fs::write(namespace.folder.path().join(role), config.to_string()).unwrap();
        }
        namespace
    }

    /// With all rights.
    pub fn tool(&self, program: &str, line: &str) -> Command {
        command(program, &format!("--namespace {} {line}", self.name), &[])
    }

    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        self.tool("kubectl", line).run().success()
    }

    #[track_caller]
    pub fn create(&self, object: Value) {
        self.tool("kubectl", "create -f -").run_with(object.to_string()).success();
    }

    /// Installs one of Kubeflow's kinds, without its operator.
    pub fn define(&self, kinds: &str) {
        let file = format!("{}/{kinds}.yaml", std::env::var("KUBEFLOW_CRDS").unwrap());
        self.tool("kubectl", "apply --server-side -f").arg(file).run().success();
    }

    /// With the rights of one role alone.
    pub fn sirtaki(&self, role: &str, line: &str) -> Command {
        let mut command = sirtaki(line, &[]);
        command.env("KUBECONFIG", self.folder.path().join(role));
        command
    }

    pub fn submitter(&self, line: &str) -> Command {
        self.sirtaki("submitter", line)
    }

    /// A claim on `folder`.
    pub fn claim(&self, name: &str, folder: &Path) {
        let (volume, size) = (format!("{}-{name}", self.name), json!({"storage": "1Gi"}));
        self.create(json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume},
            "spec": {
                "capacity": size, "accessModes": ["ReadWriteMany"], "hostPath": {"path": folder},
                "claimRef": {"namespace": self.name, "name": name},
            },
        }));
        self.create(json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name},
            "spec": {"volumeName": volume, "accessModes": ["ReadWriteMany"], "resources": {"requests": size}},
        }));
    }

    /// A claim on a new folder of the pods' user.
    pub fn writable_claim(&self, name: &str) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::chown(folder.path(), Some(1000), Some(1000)).unwrap();
        self.claim(name, folder.path());
        folder
    }

    pub fn leftovers(&self) -> String {
        self.kubectl("get jobs,pods,services,secrets,deployments -o name")
            + &self.kubectl("get serviceaccounts,roles,rolebindings -l sirtaki/job -o name")
    }

    pub fn wait_for_status(&self, job: &str, part: &str) {
        eventually(part, || self.submitter(&format!("status {job}")).run().out.contains(part));
    }
}

pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

#[track_caller]
pub fn assert_trained(output: &str) {
    let accuracy = output.rsplit_once("test accuracy: ").and_then(|(_, rest)| rest.split('%').next()?.parse().ok());
    assert!(accuracy.is_some_and(|accuracy: f64| accuracy > 70.0), "{output}");
}
