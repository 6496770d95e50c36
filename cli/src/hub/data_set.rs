//! The files of one split of a data set on the Hub, chosen as the `datasets` package chooses them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};
use serde_json::Value;

use super::download::{Repository, listed_in};
use super::is_plain_path;
use crate::input::names::{self, Split};

/// What to read of a data set.
pub struct Choice<'a> {
    pub subset: Option<&'a str>,
    pub split: Option<&'a str>,
    /// Without a `split`, the first of these that the data set has.
    pub usual_splits: &'a [&'a str],
}

impl Choice<'_> {
    pub fn is_for_training(&self) -> bool {
        self.usual_splits.contains(&Split::Train.name())
    }
}

pub struct DataSet {
    id: String,
    repository: Repository,
    /// The names of all its files.
    files: Vec<String>,
    /// The `configs` of its card.
    subsets: Vec<Value>,
}

/// The files of each split.
type Splits = BTreeMap<String, Vec<String>>;

/// The split that a file's name gives it.
type Rule<'a> = &'a dyn Fn(&Path) -> Option<String>;

/// Whether `path` reads as `owner/name`, and not as a file or a folder whose name is mistyped.
pub fn is_id(path: &Path) -> bool {
    let Some((owner, name)) = path.to_str().and_then(|text| text.split_once('/')) else {
        return false;
    };
    is_plain_path(owner)
        && is_plain_path(name)
        && !name.contains('/')
        && !Path::new(owner).exists()
        && !names::is_data_file(path)
}

impl DataSet {
    pub fn open(id: &str, revision: Option<&str>) -> Result<Self> {
        let open = || {
            let repository = Repository::open_data_set(id, revision)?;
            Ok::<_, anyhow::Error>((repository.description()?, repository))
        };
        let (description, repository) = open().with_context(|| {
            format!("`{id}` is not a file, so it is taken as a data set on the Hub")
        })?;
        let mut files: Vec<_> = listed_in(&description).map(str::to_owned).collect();
        files.retain(|name| name.split('/').all(|part| !part.is_empty() && !part.starts_with('.')));
        files.retain(|name| !name.contains('\\') && !names::describes_data(Path::new(name)));
        files.sort();
        let subsets = description["cardData"]["configs"].as_array().cloned().unwrap_or_default();
        Ok(Self { id: id.to_owned(), repository, files, subsets })
    }

    pub fn commit(&self) -> &str {
        &self.repository.commit
    }

    /// Downloads the split. It gives a description of what was chosen, and each file's name and path.
    pub fn fetch(&self, choice: &Choice) -> Result<(String, Vec<(String, PathBuf)>)> {
        let (id, subset) = (&self.id, self.subset(choice.subset)?);
        let name = subset["config_name"].as_str().unwrap_or("default");
        let splits = self.splits(subset)?;
        ensure!(
            !splits.is_empty(),
            "the data set {id} has no file of text, JSON, CSV, TSV or Parquet"
        );
        let usual = choice.usual_splits.iter().copied().find(|split| splits.contains_key(*split));
        let only = splits.keys().next().filter(|_| splits.len() == 1).map(String::as_str);
        let known = Vec::from_iter(splits.keys());
        let Some(split) = choice.split.or(usual).or(only) else {
            bail!(
                "the data set {id} has the splits {known:?}: name one with --split or --eval-split"
            );
        };
        let files = splits.get(split).filter(|files| !files.is_empty()).with_context(|| {
            format!(
                "the data set {id} has no files for a split `{split}`: its splits are {known:?}"
            )
        })?;
        let fetch = |file: &String| Ok((file.clone(), self.repository.require(file)?));
        Ok((
            format!("{id}, subset {name}, split {split}"),
            files.iter().map(fetch).collect::<Result<_>>()?,
        ))
    }

    pub fn has_subset(&self, name: &str) -> bool {
        self.subset(Some(name)).is_ok()
    }

    /// Null for the one subset of a data set that lists none.
    fn subset(&self, wanted: Option<&str>) -> Result<&Value> {
        let named = |name: &str| self.subsets.iter().find(|subset| subset["config_name"] == name);
        let found = match (wanted, &self.subsets[..]) {
            (None | Some("default"), []) => Some(&Value::Null),
            (Some(name), _) => named(name),
            (None, [only]) => Some(only),
            (None, all) => all.iter().find(|subset| subset["default"] == true).or(named("default")),
        };
        found.with_context(|| {
            let known: Vec<_> =
                self.subsets.iter().filter_map(|subset| subset["config_name"].as_str()).collect();
            let known = if known.is_empty() { vec!["default"] } else { known };
            format!("the data set {} has the subsets {known:?}: name one with --subset", self.id)
        })
    }

    fn splits(&self, subset: &Value) -> Result<Splits> {
        let folder = subset["data_dir"]
            .as_str()
            .unwrap_or_default()
            .trim_start_matches("./")
            .trim_matches('/');
        let given = &subset["data_files"];
        if given.is_null() {
            return Ok(self.splits_by_name(folder));
        }
        let mut splits = Splits::new();
        for entry in one_or_many(given) {
            let split = entry["split"].as_str().unwrap_or("train");
            let files = splits.entry(split.to_owned()).or_default();
            for pattern in one_or_many(entry.get("path").unwrap_or(entry)) {
                let invalid = || format!("the card of {} has an invalid path, {pattern}", self.id);
                let text = pattern.as_str().with_context(invalid)?.trim_start_matches("./");
                let whole = format!("{folder}/{text}").replace("**.", "**/*.");
                let pattern = Pattern::new(whole.trim_start_matches('/')).with_context(invalid)?;
                let options =
                    MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
                let is_new =
                    |file: &&String| pattern.matches_with(file, options) && !files.contains(file);
                files.extend(Vec::from_iter(self.files.iter().filter(is_new).cloned()));
            }
        }
        Ok(splits)
    }

    /// If no name says a split, all the data files are for training.
    fn splits_by_name(&self, folder: &str) -> Splits {
        let mut files: Vec<_> = (self.files.iter())
            .filter_map(|file| Some((file, Path::new(file).strip_prefix(folder).ok()?)))
            .filter(|(_, within)| names::is_data_file(within))
            .collect();
        if files.iter().any(|(_, within)| names::holds_records(within)) {
            files.retain(|(_, within)| names::holds_records(within));
        }
        let of_shard = |within: &Path| {
            let name = within.to_str()?.strip_prefix("data/")?.split_once("-of-")?.0;
            let (split, number) = name.rsplit_once('-')?;
            number.parse::<u32>().ok().map(|_| split.to_owned())
        };
        let of_words = |within: &Path| Split::of(within).map(|split| split.name().to_owned());
        let all = |_: &Path| Some("train".to_owned());
        let rules: [Rule; 3] = [&of_shard, &of_words, &all];
        let group = |rule: Rule| {
            let mut splits = Splits::new();
            for (file, within) in &files {
                rule(within).inspect(|split| {
                    splits.entry(split.clone()).or_default().push((*file).clone())
                });
            }
            splits
        };
        rules.into_iter().map(group).find(|splits| !splits.is_empty()).unwrap_or_default()
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
