//! Which job a pod is in, in which role and at which place, under each operator's conventions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub const JOB_LABEL: &str = "sirtaki/job";
pub const ROLE_LABEL: &str = "sirtaki/role";
pub const INDEX_LABEL: &str = "sirtaki/index";
const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// The labels for the job, the role and the index. The first row whose job label a pod has applies, and within a
/// column the first label. Kubernetes' own Jobs come last, because operators use them for parts of theirs.
const CONVENTIONS: &[(&str, &[&str], &[&str])] = &[
    (
        "training.kubeflow.org/job-name",
        // Worker 0 of a TFJob without a chief has the role `master`.
        &["training.kubeflow.org/replica-type", "training.kubeflow.org/job-role"],
        &["training.kubeflow.org/replica-index"],
    ),
    (JOB_LABEL, &[ROLE_LABEL], &[INDEX_LABEL, COMPLETION_INDEX]),
    ("mpi-job-name", &["mpi-job-role"], &[]),
    ("mpi_job_name", &["mpi_role_type"], &[]),
    ("tf-job-name", &["tf-replica-type"], &["tf-replica-index"]),
    ("tf_job_name", &["tf-replica-type", "job_type"], &["tf-replica-index", "task_index"]),
    ("pytorch-job-name", &["pytorch-replica-type"], &["pytorch-replica-index"]),
    ("pytorch_job_name", &["pytorch-replica-type"], &["pytorch-replica-index"]),
    ("jobset.sigs.k8s.io/jobset-name", &["jobset.sigs.k8s.io/replicatedjob-name"], &[]),
    ("batch.kubernetes.io/job-name", &[], &[COMPLETION_INDEX]),
    ("job-name", &["replica-type"], &["replica-index", COMPLETION_INDEX]),
];

/// A JobSet's roles have any names that their author likes, so a worker is whatever is not known to be something else.
const OTHER_ROLES: [&str; 12] = [
    "launcher",
    "chief",
    "master",
    "ps",
    "evaluator",
    "driver",
    "scheduler",
    "server",
    "initializer",
    "staging",
    "tensorboard",
    "jupyter",
];
const ROLES_IN_NAMES: [&str; 6] = ["worker", "launcher", "chief", "master", "ps", "evaluator"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub job: Option<String>,
    /// `None` for a worker.
    pub other_role: Option<String>,
    pub index: Option<u64>,
}

impl Identity {
    pub fn of(meta: &ObjectMeta) -> Self {
        let label = |key: &str| meta.labels.as_ref()?.get(key).map(String::as_str);
        let first = |keys: &[&str]| keys.iter().find_map(|key| label(key));
        let name = meta.name.as_deref().unwrap_or_default();
        if let Some((job, roles, indices)) = CONVENTIONS.iter().find(|(job, ..)| label(job).is_some()) {
            let index = first(indices).and_then(|index| index.parse().ok());
            // The MPI operator numbers its launcher only if that works too.
            let role = first(roles).filter(|&role| role != "launcher" || index.is_none() || label(roles[0]).is_some());
            return Self::new(label(job), role, index);
        }
        match meta.owner_references.as_deref().unwrap_or_default().first() {
            Some(owner) if owner.kind == "StatefulSet" => Self::new(Some(&owner.name), None, None),
            Some(_) => Self::default(),
            None => match label("statefulset.kubernetes.io/pod-name").and_then(|name| name.rsplit_once('-')) {
                Some((set, _)) => Self::new(Some(set), None, None),
                None => Self::from_name(name),
            },
        }
    }

    /// `JOB-ROLE-INDEX`, where one of the last two may be missing and a Job's random suffix may follow.
    fn from_name(name: &str) -> Self {
        let is_random = |word: &str| word.len() == 5 && word.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c));
        let is_role = |word: &str| ROLES_IN_NAMES.contains(&word);
        let is_index = |word: &str| word.parse::<u64>().is_ok();
        let mut words: Vec<_> = name.split('-').collect();
        if matches!(words[..], [_, .., before, last] if is_random(last) && (is_index(before) || before == "launcher")) {
            words.pop();
        }
        let index = words.pop_if(|word| is_index(word)).and_then(|index| index.parse().ok());
        let role = words.pop_if(|word| is_role(word));
        let job = Some(words.join("-")).filter(|job| !job.is_empty() && (index.is_some() || role.is_some()));
        Self::new(job.as_deref(), role, index)
    }

    fn new(job: Option<&str>, role: Option<&str>, index: Option<u64>) -> Self {
        let is_other = |role: &String| role.rsplit('-').next().is_some_and(|last| OTHER_ROLES.contains(&last));
        let other_role = role.map(str::to_ascii_lowercase).filter(is_other);
        Self { job: job.map(str::to_owned), other_role, index }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn identity(name: &str, labels: &str, owner: Option<(&str, &str)>) -> String {
        let labels = labels.replace("tk/", "training.kubeflow.org/");
        let labels: std::collections::BTreeMap<_, _> = labels.split(',').filter_map(|it| it.split_once('=')).collect();
        let owners: Vec<_> = owner.iter().map(|(kind, name)| json!({"kind": kind, "name": name})).collect();
        let meta = json!({"name": name, "labels": labels, "ownerReferences": owners});
        let Identity { job, other_role, index } = Identity::of(&serde_json::from_value(meta).unwrap());
        let index = index.map_or(String::new(), |index| format!(" {index}"));
        format!("{} {}{index}", job.unwrap_or("-".into()), other_role.unwrap_or("worker".into()))
    }

    #[test]
    fn every_generation_of_labels_is_understood() {
        for (labels, expected) in [
            ("tk/job-name=j,tk/job-role=worker,tk/replica-index=3", "j worker 3"),
            ("tk/job-name=j,tk/job-role=launcher,job-name=j-launcher", "j launcher"),
            ("tk/job-name=j,tk/job-role=launcher,tk/replica-index=0", "j worker 0"),
            ("tk/job-name=j,tk/replica-type=launcher,tk/replica-index=0", "j launcher 0"),
            ("tk/job-name=j,tk/job-role=master,tk/replica-type=worker,tk/replica-index=0", "j worker 0"),
            ("tk/job-name=j,tk/replica-type=ps,tk/replica-index=1", "j ps 1"),
            ("mpi-job-name=j,mpi-job-role=worker", "j worker"),
            ("mpi_job_name=j,mpi_role_type=launcher,job-name=j-launcher", "j launcher"),
            ("tf-job-name=j,tf-replica-type=Chief,tf-replica-index=0", "j chief 0"),
            ("pytorch-job-name=j,pytorch-replica-type=worker,pytorch-replica-index=2", "j worker 2"),
            ("job-name=j,replica-type=evaluator,replica-index=0", "j evaluator 0"),
            (
                "jobset.sigs.k8s.io/jobset-name=j,jobset.sigs.k8s.io/replicatedjob-name=node,job-name=j-node-0",
                "j worker",
            ),
            ("batch.kubernetes.io/job-name=j,batch.kubernetes.io/job-completion-index=11", "j worker 11"),
            (
                "jobset.sigs.k8s.io/jobset-name=j,jobset.sigs.k8s.io/replicatedjob-name=model-initializer",
                "j model-initializer",
            ),
            ("statefulset.kubernetes.io/pod-name=hvd-worker-0", "hvd-worker worker"),
            ("sirtaki/job=j,sirtaki/role=staging,job-name=j-staging", "j staging"),
            ("sirtaki/job=j,sirtaki/role=server,sirtaki/index=1", "j server 1"),
        ] {
            assert_eq!(identity("pod", labels, None), expected, "{labels}");
        }
        assert_eq!(identity("db-master-1", "", Some(("StatefulSet", "db-master"))), "db-master worker");
        assert_eq!(identity("web-1-24567", "", Some(("ReplicaSet", "web-1"))), "- worker");
    }

    #[test]
    fn without_labels_the_name_tells() {
        for (name, expected) in [
            ("my-job-worker-10", "my-job worker 10"),
            ("j-launcher", "j launcher"),
            ("j-launcher-x7k2p", "j launcher"),
            ("j-ps-0", "j ps 0"),
            ("idx-0-2jvmt", "idx worker 0"),
            ("idx-1-24567", "idx worker 1"),
            ("set-2", "set worker 2"),
            ("worker-2", "- worker 2"),
            ("web-7d4b9c8f6-x7k2p", "- worker"),
        ] {
            assert_eq!(identity(name, "", None), expected);
        }
    }
}
