//! Downloads from the Hugging Face Hub, into the cache that its other clients share.
//!
//! The Hub's own crate, `hf-hub` 1.0, is not used: it checks no hash, records any 404 for good,
//! ignores `HF_HUB_OFFLINE`, and brings an asynchronous runtime and some 300 crates.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use sha2::Digest;

use super::client::{ATTEMPTS, Client, Listing, Unreachable, is_hex};
use super::{environment, gguf, is_plain_path};
use crate::console::{note, printable};
use crate::folder::{self, ADAPTER, ADAPTER_CONFIG, CONFIG, MODEL, SHARD_INDEX};
use crate::lock;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    DataSet,
}

pub struct Repository {
    id: String,
    cache: PathBuf,
    /// Every file comes from this one.
    pub commit: String,
    client: Client,
    is_offline: AtomicBool,
    /// What this process was told is missing, in a way too vague to keep.
    absent: Mutex<HashSet<String>>,
}

impl Repository {
    pub fn open_data_set(id: &str, revision: Option<&str>) -> Result<Self> {
        Self::open(Kind::DataSet, id, revision, &[])
    }

    /// `gguf` is the file that is wanted of it, if one is named.
    pub fn open_model(id: &str, revision: Option<&str>, gguf: Option<&str>) -> Result<Self> {
        Self::open(
            Kind::Model,
            id,
            revision,
            &gguf.map_or(vec![CONFIG, ADAPTER_CONFIG], |file| vec![file]),
        )
    }

    /// A branch or a tag means the commit that the cache has for it, or else the latest. A model has one of `expected`,
    /// or else a GGUF file.
    fn open(kind: Kind, id: &str, revision: Option<&str>, expected: &[&str]) -> Result<Self> {
        let revision = revision.unwrap_or("main");
        ensure!(is_plain_path(revision), "`{revision}` is not a branch, a tag or a commit");
        let (in_cache, in_url) = match kind {
            Kind::Model => ("models", ""),
            Kind::DataSet => ("datasets", "datasets/"),
        };
        let mut repository = Self {
            id: id.to_owned(),
            cache: environment::cache()?.join(format!("{in_cache}--{}", id.replace('/', "--"))),
            commit: revision.to_owned(),
            client: Client::new(format!("{in_url}{id}"))?,
            is_offline: environment::is_offline().into(),
            absent: Mutex::default(),
        };
        if !is_hex(revision, 40) {
            repository.commit = repository.resolve(kind, revision, expected)?;
        }
        Ok(repository)
    }

    fn resolve(&self, kind: Kind, revision: &str, expected: &[&str]) -> Result<String> {
        let reference = self.cache.join("refs").join(revision);
        let cached = fs::read_to_string(&reference).unwrap_or_default();
        if is_hex(cached.trim(), 40) {
            return Ok(cached.trim().to_owned());
        }
        self.require_online(revision)?;
        let commit = match kind {
            Kind::Model => self.commit_of_model(revision, expected)?,
            Kind::DataSet => self.client.describe(revision)?["sha"].as_str().map(str::to_owned),
        };
        let commit =
            commit.filter(|commit| is_hex(commit, 40)).context("the Hub named no revision")?;
        folder::write(&reference, &commit)?;
        Ok(commit)
    }

    fn commit_of_model(&self, revision: &str, expected: &[&str]) -> Result<Option<String>> {
        for file in expected {
            let listing = self.client.look_up(revision, file, ATTEMPTS)?;
            if listing.exists {
                return Ok(listing.commit);
            }
        }
        let description = self.client.describe(revision).unwrap_or_default();
        ensure!(
            listed_in(&description).any(gguf::has_extension),
            "the Hub has no model {} at {revision} with a {}",
            self.id,
            expected[0]
        );
        Ok(description["sha"].as_str().map(str::to_owned))
    }

    fn require_online(&self, revision: &str) -> Result<()> {
        ensure!(
            !self.is_offline(),
            "HF_HUB_OFFLINE is set, and the cache lacks {} at {revision}",
            self.id
        );
        Ok(())
    }

    /// Its files. Offline, a model that was never listed has those that are in the cache.
    pub fn files(&self) -> Result<Vec<String>> {
        match self.description() {
            Err(_) if self.is_offline() => Ok(folder::names_in(&self.snapshot()).collect()),
            description => Ok(listed_in(&description?)
                .filter(|file| is_plain_path(file))
                .map(str::to_owned)
                .collect()),
        }
    }

    /// Its files and its card. It is kept, since a commit never changes.
    pub fn description(&self) -> Result<serde_json::Value> {
        let path = self.path(".descriptions", "description.json");
        if let Some(kept) = folder::read_json(&path)? {
            return Ok(kept);
        }
        self.require_online(&self.commit)?;
        let description = self.client.describe(&self.commit)?;
        folder::write_json(&path, &description)?;
        Ok(description)
    }

    fn is_offline(&self) -> bool {
        self.is_offline.load(Ordering::Relaxed)
    }

    fn path(&self, kind: &str, file: &str) -> PathBuf {
        self.cache.join(kind).join(&self.commit).join(file)
    }

    /// Where the files that have been fetched are.
    pub fn snapshot(&self) -> PathBuf {
        self.path("snapshots", "")
    }

    /// Weights come last, so a model that has them all has been fetched whole.
    fn has_weights(&self) -> bool {
        let shards = msamp::Pretrained::shards(self.snapshot().join(SHARD_INDEX));
        [MODEL, ADAPTER].iter().any(|name| self.snapshot().join(name).is_file())
            || shards.is_ok_and(|shards| shards.iter().all(|shard| shard.is_file()))
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        let found = self.get(file)?;
        let place = if self.is_offline() { " in the cache, and the Hub is offline" } else { "" };
        found.with_context(|| format!("{} has no {file}{place}", self.id))
    }

    /// `None` if there is no such file, or, offline, if the cache has none.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let (path, marker) = (self.path("snapshots", file), self.path(".no_exist", file));
        if path.is_file() {
            return Ok(Some(path));
        }
        if self.is_offline() || marker.exists() || lock(&self.absent).contains(file) {
            return Ok(None);
        }
        let is_whole = self.has_weights();
        let listing =
            match self.client.look_up(&self.commit, file, if is_whole { 2 } else { ATTEMPTS }) {
                Err(error) if is_whole || error.is::<Unreachable>() && self.snapshot().is_dir() => {
                    note!("warning: {} is only what is cached: {error}", self.id);
                    self.is_offline.store(true, Ordering::Relaxed);
                    return Ok(None);
                }
                listing => listing?,
            };
        if listing.exists {
            let stored = self.store(file, &listing, &path);
            stored.with_context(|| format!("cannot download {file} of {}", self.id))?;
            return Ok(Some(path));
        }
        // Other tools believe this marker for good, so it takes the Hub's own word.
        if listing.is_known_absent && listing.commit.as_ref() == Some(&self.commit) {
            folder::write(&marker, "")?;
        }
        lock(&self.absent).insert(file.to_owned());
        Ok(None)
    }

    /// A file with a hash lies in `blobs/`, where every commit that has it finds it.
    fn store(&self, file: &str, listing: &Listing, path: &Path) -> Result<()> {
        if !is_hex(&listing.tag, 40) && !is_hex(&listing.tag, 64) {
            return self.download(file, listing, path);
        }
        let blob = self.cache.join("blobs").join(&listing.tag);
        if !blob.is_file() {
            self.download(file, listing, &blob)?;
        }
        fs::create_dir_all(path.with_file_name(""))?;
        #[cfg(unix)]
        let linked = {
            let to_cache = "../".repeat(1 + file.split('/').count());
            std::os::unix::fs::symlink(format!("{to_cache}blobs/{}", listing.tag), path)
        };
        #[cfg(not(unix))]
        let linked = fs::hard_link(&blob, path);
        // Another process may have been first, and some file systems have no links.
        if linked.is_err() && !path.is_file() {
            fs::rename(&blob, path)?;
        }
        Ok(())
    }

    /// Only a file that passes its checks gets its name. A later run goes on from a partial one.
    fn download(&self, file: &str, listing: &Listing, path: &Path) -> Result<()> {
        let name = format!("{}-{}.incomplete", self.commit, file.replace('/', "--"));
        let partial = self.cache.join("blobs").join(name);
        for folder in [&partial, path].into_iter().filter_map(Path::parent) {
            fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
        }
        let mut out = File::options().append(true).create(true).open(&partial)?;
        // Waits for another process with the same download. Some file systems have no locks.
        let _ = out.lock();
        let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}")?;
        let bar = ProgressBar::new(listing.size.unwrap_or(0)).with_style(style);
        bar.set_message(printable(file));
        let mut failures = 0;
        while !path.is_file() {
            let had = out.seek(io::SeekFrom::End(0))?;
            if listing.size.is_none_or(|size| had < size) {
                let (start, body) = self.client.fetch(&self.commit, file, had)?;
                out.set_len(start)?;
                bar.set_position(start);
                let body =
                    body.take(listing.size.map_or(u64::MAX, |size| size.saturating_sub(start)));
                let copied = io::copy(&mut bar.wrap_read(body), &mut out);
                let has = out.metadata()?.len();
                if copied.is_err() || listing.size.is_some_and(|size| has < size) {
                    failures += usize::from(has <= had || start < had);
                    if failures == ATTEMPTS {
                        return Err(copied.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()))
                            .context(format!("it is cut short after {has} bytes"));
                    }
                    continue;
                }
            }
            match check(&partial, file, listing) {
                Ok(()) => {
                    out.sync_all()?;
                    fs::rename(&partial, path)?;
                }
                Err(error) => {
                    out.set_len(0)?;
                    failures += 1;
                    if failures >= ATTEMPTS || had == 0 {
                        return Err(error);
                    }
                }
            }
        }
        Ok(())
    }
}

/// The files in a repository's description.
pub fn listed_in(description: &serde_json::Value) -> impl Iterator<Item = &str> {
    description["siblings"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|entry| entry["rfilename"].as_str())
}

fn hash<D: Digest>(prefix: &str, path: &Path) -> Result<String> {
    let mut hasher = D::new_with_prefix(prefix);
    super::read_through(path, |bytes| hasher.update(bytes))?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The Hub's tag is the SHA-256 of a large file, and git's hash of another. A mirror may have neither.
fn check(path: &Path, file: &str, listing: &Listing) -> Result<()> {
    let size = fs::metadata(path)?.len();
    ensure!(listing.size.is_none_or(|listed| listed == size), "it has another size than listed");
    let found = match listing.tag.as_str() {
        tag if is_hex(tag, 64) => hash::<sha2::Sha256>("", path)?,
        tag if is_hex(tag, 40) => hash::<sha1::Sha1>(&format!("blob {size}\0"), path)?,
        _ if file.ends_with(".safetensors") => {
            return Ok(msamp::Pretrained::open(&[path], &msamp::nn::VarMap::new()).map(drop)?);
        }
        // That of a data set may be JSON Lines.
        _ if file.ends_with(".json") && folder::is_output_file(file) => {
            let parsed = serde_json::from_slice::<serde::de::IgnoredAny>(&fs::read(path)?);
            return parsed.map(drop).context("it is not JSON");
        }
        _ => return Ok(()),
    };
    ensure!(found == listing.tag, "its hash is {found}, and the Hub lists {}", listing.tag);
    Ok(())
}
