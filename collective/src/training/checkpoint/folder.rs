//! Numbered checkpoints in a folder, each of which appears and disappears in one rename.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind::NotFound};
use std::path::{Path, PathBuf};

use super::format::{self, Unreadable};
use crate::error::{Error, ErrorKind, Result};
use crate::os;
use crate::training::Snapshot;

/// The starts of names, which go on with a number.
const WHOLE: &str = "checkpoint-";
const WRITING: &str = ".writing-";
/// A whole one that is being replaced. It counts until its successor is in place.
const REPLACED: &str = ".replaced-";
const REMOVING: &str = ".removing-";

#[derive(Clone, Debug)]
pub(super) struct Folder {
    pub path: PathBuf,
    pub keep: usize,
}

impl Folder {
    pub fn latest(&self) -> Result<Option<(u64, Snapshot)>> {
        let mut damage = Vec::new();
        for (number, path) in
            self.list(&[REPLACED, WHOLE]).map_err(|cause| self.could_not("read", cause))?.into_iter().rev()
        {
            match format::read(&path) {
                Ok(snapshot) => {
                    damage.iter().for_each(|damage| os::warn(format_args!("{damage}; using {}", path.display())));
                    return Ok(Some((number, snapshot)));
                }
                Err(Unreadable::Damaged(how)) => damage.push(format!("{} is damaged: {how}", path.display())),
                Err(Unreadable::FromLaterRelease(version)) => {
                    let (path, ours) = (path.display(), format::VERSION);
                    let problem =
                        format!("{path} has format {version}, and this Sirtaki reads up to {ours}; upgrade it");
                    return Err(Error::new(ErrorKind::Storage, problem));
                }
            }
        }
        if damage.is_empty() {
            return Ok(None);
        }
        let problem = format!("no checkpoint is whole: {}; remove them to start afresh", damage.join("; "));
        Err(Error::new(ErrorKind::Storage, problem))
    }

    /// `fill` writes the files into the folder that it is given.
    pub fn add(&self, number: u64, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let could_not = |cause| self.could_not(&format!("write checkpoint {number} in"), cause);
        let staging = self.private(WRITING, number).map_err(could_not)?;
        // Leftovers are only a waste of space, and the next checkpoint tries again.
        _ = self.remove(self.list(&[WRITING]).into_iter().flatten().filter(|(other, _)| *other <= number));
        fs::create_dir_all(&staging).map_err(could_not)?;
        match fill(&staging).and_then(|()| self.publish(&staging, number)) {
            Ok(()) => _ = self.prune(number),
            // Another writer has overtaken this one, and taken its files for leftovers.
            Err(cause) if cause.kind() == NotFound && !staging.exists() && self.path.is_dir() => {}
            Err(cause) => {
                _ = fs::remove_dir_all(&staging);
                return Err(could_not(cause));
            }
        }
        Ok(())
    }

    pub fn could_not(&self, action: &str, cause: io::Error) -> Error {
        Error::new(ErrorKind::Storage, format!("could not {action} {}: {cause}", self.path.display()))
    }

    fn publish(&self, staging: &Path, number: u64) -> io::Result<()> {
        let target = self.path.join(format!("{WHOLE}{number:012}"));
        if target.exists() {
            fs::rename(&target, self.private(REPLACED, number)?)?;
        }
        fs::rename(staging, target)?;
        File::open(&self.path)?.sync_all()
    }

    /// Counts only from `number` down, so neither a damaged later checkpoint nor a late writer pushes out a good one.
    fn prune(&self, number: u64) -> io::Result<()> {
        let up_to = |start| Ok::<_, io::Error>(self.list(&[start])?.into_iter().filter(|(other, _)| *other <= number));
        self.remove(up_to(WHOLE)?.rev().skip(self.keep).chain(up_to(REPLACED)?))
    }

    fn remove(&self, mut folders: impl Iterator<Item = (u64, PathBuf)>) -> io::Result<()> {
        folders.try_for_each(|(_, path)| fs::rename(path, self.private(REMOVING, 0)?))?;
        self.list(&[REMOVING])?.into_iter().try_for_each(|(_, path)| fs::remove_dir_all(path))
    }

    /// A name that no other writer has.
    fn private(&self, start: &str, number: u64) -> io::Result<PathBuf> {
        Ok(self.path.join(format!("{start}{number}-{:.16}", blake3::Hash::from_bytes(os::random()?).to_hex())))
    }

    /// In ascending order. A copy that someone has named `checkpoint-12-best` is none of ours.
    fn list(&self, starts: &[&str]) -> io::Result<BTreeSet<(u64, PathBuf)>> {
        let mut found = BTreeSet::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            let number = |&start: &&str| {
                let rest = path.file_name()?.to_str()?.strip_prefix(start)?;
                if start == WHOLE { rest } else { rest.split('-').next()? }.parse().ok()
            };
            found.extend(starts.iter().find_map(number).map(|number| (number, path.clone())));
        }
        Ok(found)
    }
}
