//! The Kubernetes objects of a job. The Helm chart in `k8s/chart` makes the same, and a test holds them together.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use sirtaki::Token;

use super::Kind;
use super::spec::Spec;
use crate::pods::{JOB_LABEL, ROLE_LABEL};

pub const CONTAINER: &str = "main";
const RENDEZVOUS_PORT: u16 = 29400;

/// A node may first have to be made, and then to pull the image.
const START_TIMEOUT: (&str, &str) = ("SIRTAKI_START_TIMEOUT", "30min");

/// Where the MPI operator is to put the job's key pair, and a port that needs no privilege.
const SSH_FOLDER: &str = "/etc/sirtaki-ssh";
const SSH_PORT: &str = "2222";

/// The job itself comes first.
pub fn objects(spec: &Spec, token: &Token) -> Vec<Value> {
    let mut objects = match spec.kind {
        Kind::Job => indexed_job(spec, token),
        Kind::MpiJob => vec![mpi_job(spec)],
    };
    objects.iter_mut().for_each(drop_unset);
    objects
}

fn indexed_job(spec: &Spec, token: &Token) -> Vec<Value> {
    let Spec { name, workers, .. } = spec;
    let (size, secret) = ((workers * spec.slots()).to_string(), format!("{name}-token"));
    let mut command: Vec<_> = spec.command.iter().map(|word| literal(word)).collect();
    if spec.slots() > 1 {
        let part = format!("$(JOB_COMPLETION_INDEX)/{workers}");
        command.splice(..0, ["sirtaki", "run", "-np", &size, "--part", &part, "--"].map(String::from));
    }
    let own = [
        json!({"name": "SIRTAKI_SIZE", "value": size}),
        json!({"name": "SIRTAKI_RENDEZVOUS", "value": format!("{name}-0.{name}:{RENDEZVOUS_PORT}")}),
        from_secret("SIRTAKI_TOKEN", &secret, "token"),
    ];
    let mut pod = worker(spec, command, own.into_iter().chain(variables(spec)).collect());
    pod["spec"]["subdomain"] = json!(name);
    vec![
        json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels(spec, None)},
            // A rank that started again would find no job to join.
            "spec": {
                "completionMode": "Indexed", "completions": workers, "parallelism": workers, "backoffLimit": 0,
                "template": pod,
            },
        }),
        json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": secret, "labels": labels(spec, None)},
            "stringData": {"token": token.expose()},
        }),
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "labels": labels(spec, None)},
            "spec": {
                "clusterIP": "None", "publishNotReadyAddresses": true,
                "selector": {JOB_LABEL: name, ROLE_LABEL: "worker"},
            },
        }),
    ]
}

/// The workers run sshd, with all its settings on the command line so that the image needs none.
fn mpi_job(spec: &Spec) -> Value {
    let words = |line: String| line.split_whitespace().map(String::from).collect::<Vec<_>>();
    let sshd = words(format!(
        "/usr/sbin/sshd -De -f /dev/null -p {SSH_PORT} -h {SSH_FOLDER}/id_rsa -o PidFile=none -o StrictModes=no
         -o AuthorizedKeysFile={SSH_FOLDER}/authorized_keys -o PasswordAuthentication=no"
    ));
    let mut mpirun = words(format!(
        "sirtaki run --mpi --hostfile /etc/mpi/hostfile --ssh-port {SSH_PORT} --ssh-identity {SSH_FOLDER}/id_rsa
         --ssh-option StrictHostKeyChecking=no --ssh-option UserKnownHostsFile=/dev/null --ssh-option LogLevel=ERROR
         --ssh-option ConnectionAttempts=60"
    ));
    // sshd gives a session none of the container's variables.
    mpirun.extend(spec.variable_names().flat_map(|name| ["-x", name]).chain(["--"]).map(String::from));
    mpirun.extend(spec.command.iter().map(|word| literal(word)));

    let mut worker = worker(spec, sshd, Vec::new());
    worker["spec"]["containers"][0]["readinessProbe"] =
        json!({"tcpSocket": {"port": SSH_PORT.parse::<u16>().ok()}, "periodSeconds": 5});
    json!({
        "apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob",
        "metadata": {"name": spec.name, "labels": labels(spec, None)},
        "spec": {
            "slotsPerWorker": spec.slots(), "sshAuthMountPath": SSH_FOLDER,
            "launcherCreationPolicy": "WaitForWorkersReady",
            "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": 0},
            "mpiReplicaSpecs": {
                "Launcher": {
                    "replicas": 1, "restartPolicy": "Never", "template": pod(spec, "launcher", mpirun, variables(spec)),
                },
                "Worker": {"replicas": spec.workers, "restartPolicy": "Never", "template": worker},
            },
        },
    })
}

fn pod(spec: &Spec, role: &str, command: Vec<String>, variables: Vec<Value>) -> Value {
    let pull_secrets: Vec<_> = spec.pull_secret.iter().map(|name| json!({"name": name})).collect();
    json!({
        "metadata": {"labels": labels(spec, Some(role))},
        "spec": {
            // Keeps the program from being process 1, which ignores SIGTERM.
            "shareProcessNamespace": true,
            "restartPolicy": (spec.kind == Kind::Job).then_some("Never"),
            "enableServiceLinks": false,
            "serviceAccountName": spec.service_account,
            "automountServiceAccountToken": spec.service_account.is_some(),
            "imagePullSecrets": pull_secrets,
            "nodeSelector": BTreeMap::from_iter(spec.node_selector.clone()),
            "tolerations": (spec.gpus > 0).then(|| json!([{"key": "nvidia.com/gpu", "operator": "Exists"}])),
            "securityContext": {
                "runAsNonRoot": spec.user != 0, "runAsUser": spec.user, "runAsGroup": spec.user,
                "fsGroup": spec.user, "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": CONTAINER, "image": spec.image, "imagePullPolicy": spec.pull_policy,
                "command": command, "env": variables,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}

fn worker(spec: &Spec, command: Vec<String>, variables: Vec<Value>) -> Value {
    let gpus = (spec.gpus > 0).then(|| spec.gpus.to_string());
    let usual = [("cpu", &spec.cpu), ("memory", &spec.memory), ("nvidia.com/gpu", &gpus)];
    let usual = usual.into_iter().filter_map(|(name, amount)| Some((name.to_owned(), amount.clone()?)));
    let limits: BTreeMap<_, _> = usual.chain(spec.resource.clone()).collect();

    // NCCL and data loaders need more than a pod's 64 MiB.
    let mut volumes = vec![json!({"name": "shm", "emptyDir": {"medium": "Memory"}})];
    let mut mounts = vec![json!({"name": "shm", "mountPath": "/dev/shm"})];
    // A pod that has one claim as two volumes does not start.
    let claims: BTreeSet<_> = spec.mounts().into_iter().map(|mount| mount.claim).collect();
    for (index, claim) in claims.iter().enumerate() {
        let name = format!("claim-{index}");
        volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": claim}}));
        let own = spec.mounts().into_iter().filter(|mount| mount.claim == *claim);
        mounts.extend(own.map(|mount| json!({"name": name, "mountPath": mount.path, "readOnly": mount.is_read_only})));
    }
    let mut pod = pod(spec, "worker", command, variables);
    pod["spec"]["volumes"] = json!(volumes);
    pod["spec"]["containers"][0]["volumeMounts"] = json!(mounts);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": limits});
    pod
}

fn labels(spec: &Spec, role: Option<&str>) -> Value {
    let mut labels = json!({JOB_LABEL: spec.name, ROLE_LABEL: role});
    spec.label.iter().for_each(|(key, value)| labels[key] = json!(value));
    labels
}

fn variables(spec: &Spec) -> Vec<Value> {
    let default = Some(START_TIMEOUT).filter(|(name, _)| !spec.variable_names().any(|own| own == *name));
    let plain = default.into_iter().chain(spec.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    let plain = plain.map(|(name, value)| json!({"name": name, "value": literal(value)}));
    plain.chain(spec.secret_env.iter().map(|(secret, key)| from_secret(key, secret, key))).collect()
}

fn from_secret(variable: &str, secret: &str, key: &str) -> Value {
    json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
}

/// The kubelet expands `$(NAME)` in commands and values, and reads `$$` as `$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn drop_unset(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_unset),
        Value::Object(fields) => fields.retain(|_, field| {
            drop_unset(field);
            !field.is_null() && *field != json!([]) && *field != json!({})
        }),
        _ => {}
    }
}
