//! A TFJob. Kubeflow's operator gives each pod a Service and `TF_CONFIG`, from which ranks and servers take their places.

use serde_json::{Value, json};

use super::metadata;
use super::template::{program, server, settings, token_variable, variables, worker};
use crate::jobs::spec::Spec;
use crate::pods::ROLE_LABEL;

pub fn job(spec: &Spec) -> Value {
    let own = || [token_variable(spec)].into_iter();
    let trainer = worker(spec, program(spec), own().chain(variables(spec)).collect());
    // `ExitCode` replaces a pod that a signal has ended. A rank that started again would find no job to join.
    let restart = if spec.servers() > 0 { "ExitCode" } else { "Never" };
    let mut roles = json!({});
    for (role, replicas, mut template) in [
        ("Chief", spec.chief.into(), trainer.clone()),
        ("Worker", spec.workers(), trainer.clone()),
        ("Evaluator", spec.evaluator.into(), trainer),
        ("PS", spec.servers(), server(spec, &[], own().chain(settings(spec)).collect())),
    ] {
        template["metadata"]["labels"][ROLE_LABEL] = json!(role.to_lowercase());
        // The operator looks for this name.
        template["spec"]["containers"][0]["name"] = json!("tensorflow");
        roles[role] = json!(
            (replicas > 0).then(|| json!({"replicas": replicas, "restartPolicy": restart, "template": template}))
        );
    }
    json!({
        "apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": metadata(spec, ""),
        "spec": {
            "successPolicy": (!spec.chief).then_some("AllWorkers"), "runPolicy": {"cleanPodPolicy": "Running"},
            "tfReplicaSpecs": roles,
        },
    })
}
