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

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use sha2::Digest;

use super::client::{ATTEMPTS, Client, Listing, Unreachable, is_hex, setting};
use crate::console::note;
use crate::folder;
use crate::lock;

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

fn home() -> Result<PathBuf> {
    let caches = setting("XDG_CACHE_HOME").map(PathBuf::from);
    let usual = || {
        Some(caches.or(std::env::home_dir().map(|home| home.join(".cache")))?.join("huggingface"))
    };
    setting("HF_HOME")
        .map(PathBuf::from)
        .or_else(usual)
        .context("set HF_HOME to a folder for models")
}

impl Repository {
    /// A branch or a tag means the commit that the cache has for it, or else the latest.
    pub fn open(id: &str, revision: &str) -> Result<Self> {
        let home = home()?;
        let models = setting("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
        let token_path = setting("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from);
        let is_on = |value: String| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on");
        let mut repository = Self {
            id: id.to_owned(),
            cache: models.join(format!("models--{}", id.replace('/', "--"))),
            commit: revision.to_owned(),
            client: Client::new(setting("HF_TOKEN").or(fs::read_to_string(token_path).ok()))?,
            is_offline: setting("HF_HUB_OFFLINE").is_some_and(is_on).into(),
            absent: Mutex::default(),
        };
        if !is_hex(revision, 40) {
            repository.commit = repository.resolve(revision)?;
        }
        Ok(repository)
    }

    fn resolve(&self, revision: &str) -> Result<String> {
        let (id, reference) = (&self.id, self.cache.join("refs").join(revision));
        let cached = fs::read_to_string(&reference).unwrap_or_default();
        if is_hex(cached.trim(), 40) {
            return Ok(cached.trim().to_owned());
        }
        ensure!(
            !self.is_offline(),
            "HF_HUB_OFFLINE is set, and the cache lacks {id} at {revision}"
        );
        for file in ["config.json", "adapter_config.json"] {
            let listing = self.client.look_up(id, revision, file)?;
            if listing.exists {
                let commit = listing.commit.context("the Hub named no revision")?;
                folder::write(&reference, &commit)?;
                return Ok(commit);
            }
        }
        bail!("the Hub has no model {id} at {revision} with a config.json")
    }

    pub fn is_offline(&self) -> bool {
        self.is_offline.load(Ordering::Relaxed)
    }

    fn path(&self, kind: &str, file: &str) -> PathBuf {
        self.cache.join(kind).join(&self.commit).join(file)
    }

    /// `None` if the model has no such file, or, offline, if the cache has none.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let (path, marker) = (self.path("snapshots", file), self.path(".no_exist", file));
        if path.is_file() {
            return Ok(Some(path));
        }
        if self.is_offline() || marker.exists() || lock(&self.absent).contains(file) {
            return Ok(None);
        }
        let listing = match self.client.look_up(&self.id, &self.commit, file) {
            Err(error) if error.is::<Unreachable>() && self.path("snapshots", "").is_dir() => {
                note!("warning: the Hub cannot be reached, so {} is only what is cached", self.id);
                self.is_offline.store(true, Ordering::Relaxed);
                return Ok(None);
            }
            listing => listing?,
        };
        if listing.exists {
            let downloaded = self.download(file, &listing, &path);
            downloaded.with_context(|| format!("cannot download {file} of {}", self.id))?;
            return Ok(Some(path));
        }
        // Other tools believe this marker for good, so it takes the Hub's own word.
        if listing.is_known_absent && listing.commit.as_ref() == Some(&self.commit) {
            folder::write(&marker, "")?;
        }
        lock(&self.absent).insert(file.to_owned());
        Ok(None)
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
        bar.set_message(file.to_owned());
        let mut failures = 0;
        while !path.is_file() {
            let had = out.seek(io::SeekFrom::End(0))?;
            if listing.size.is_none_or(|size| had < size) {
                let (start, body) = self.client.fetch(&self.id, &self.commit, file, had)?;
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
        _ if file.ends_with(".json") => {
            let parsed = serde_json::from_slice::<serde::de::IgnoredAny>(&fs::read(path)?);
            return parsed.map(drop).context("it is not JSON");
        }
        _ => return Ok(()),
    };
    ensure!(found == listing.tag, "its hash is {found}, and the Hub lists {}", listing.tag);
    Ok(())
}
