//! A job with a master: a Job of one pod, whose annotations hold the templates of the pods that it is to make.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use sirtaki::Token;

use super::template::{checkpoint_variable, from_field, pod, program, token_variable, variables, worker};
use super::{drop_unset, metadata, service, token_secret};
use crate::jobs::RBAC;
use crate::jobs::master::MASTER_COMMAND;
use crate::jobs::record::{Plan, Wanted, annotation};
use crate::jobs::slots::SLOTS_COMMAND;
use crate::jobs::spec::{Elastic, Spec};

/// As long as the workers of any other job wait for each other.
const TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub fn objects(spec: &Spec, token: &Token) -> Vec<Value> {
    let mut objects = vec![job(spec)];
    objects.extend(rights(spec));
    objects.extend([token_secret(spec, token), service(spec, None)]);
    objects
}

fn job(spec: &Spec) -> Value {
    let mut plan = Plan {
        workers: spec.worker_range(),
        slots: spec.slots(),
        servers: 0,
        timeout: spec.elastic.elastic_timeout.unwrap_or(TIMEOUT),
        resets: spec.elastic.reset_limit,
        worker_template: worker_template(spec),
        server_template: Value::Null,
    };
    [&mut plan.worker_template, &mut plan.server_template].into_iter().for_each(drop_unset);
    let mut metadata = metadata(spec, "");
    metadata["annotations"] = json!(BTreeMap::from([annotation(&plan), annotation(&Wanted(spec.workers()))]));
    let on_exit = |action, codes: &[u8]| json!({"action": action, "onExitCodes": {"operator": "In", "values": codes}});
    json!({
        "apiVersion": "batch/v1", "kind": "Job", "metadata": metadata,
        "spec": {
            // A master that was evicted or deleted (143) is always followed by another. One that has ended with an
            // error, or could not start (128), never is. Any other end counts toward the limit.
            "podFailurePolicy": {"rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                on_exit("Ignore", &[143]),
                on_exit("FailJob", &[1, 2, 128]),
            ]},
            "backoffLimit": 6,
            "template": master_template(spec),
        },
    })
}

fn master_template(spec: &Spec) -> Value {
    let Elastic { master_cpu: cpu, master_memory: memory, master_node_selector: nodes, .. } = &spec.elastic;
    let command = ["sirtaki", MASTER_COMMAND, &spec.name, "$(POD_NAME)", "$(POD_IP)"].map(String::from);
    let own = [from_field("POD_NAME", "metadata.name"), from_field("POD_IP", "status.podIP"), token_variable(spec)];
    // It has to agree with the workers on settings, and has no use for the program's secrets.
    let settings =
        variables(spec).into_iter().filter(|it| it["name"].as_str().is_some_and(|it| it.starts_with("SIRTAKI_")));

    let mut template = pod(spec, "master", command.into(), own.into_iter().chain(settings).collect());
    let pod = &mut template["spec"];
    (pod["hostname"], pod["subdomain"]) = (json!(master_name(spec)), json!(spec.name));
    (pod["serviceAccountName"], pod["automountServiceAccountToken"]) = (json!(master_name(spec)), json!(true));
    if !nodes.is_empty() {
        pod["nodeSelector"] = json!(BTreeMap::from_iter(nodes.clone()));
    }
    // A pod without requests is the first to be evicted.
    pod["containers"][0]["resources"] = json!({
        "limits": {"cpu": cpu, "memory": memory},
        "requests": {"cpu": cpu.as_deref().unwrap_or("100m"), "memory": memory.as_deref().unwrap_or("128Mi")},
    });
    template
}

/// The master adds `SIRTAKI_MASTER`.
fn worker_template(spec: &Spec) -> Value {
    let mut command = program(spec);
    if spec.slots() > 1 {
        command.splice(..0, ["sirtaki", SLOTS_COMMAND, &spec.slots().to_string(), "--"].map(String::from));
    }
    let slot = json!({"name": "SIRTAKI_SLOT", "value": "0"});
    let own = [from_field("SIRTAKI_WORKER", "metadata.name"), slot, token_variable(spec)];
    worker(spec, command, own.into_iter().chain(checkpoint_variable(spec)).chain(variables(spec)).collect())
}

fn master_name(spec: &Spec) -> String {
    format!("{}-master", spec.name)
}

/// Kubernetes cannot narrow rights on pods to those with a label.
fn rights(spec: &Spec) -> [Value; 3] {
    let (metadata, name, own) = (metadata(spec, "-master"), master_name(spec), [&spec.name]);
    [
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({
            "apiVersion": RBAC, "kind": "Role", "metadata": metadata,
            "rules": [
                {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "create", "delete"]},
                {"apiGroups": [""], "resources": ["services"], "resourceNames": own, "verbs": ["get"]},
                {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": own, "verbs": ["get", "patch"]},
            ],
        }),
        json!({
            "apiVersion": RBAC, "kind": "RoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        }),
    ]
}
