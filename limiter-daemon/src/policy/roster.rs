//! The listed tenants, by name and by key. There may be a million, so an entry is small.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{KeyDigest, Tenant};

#[derive(Default)]
pub struct Roster {
    by_name: HashSet<Listed>,
    /// By the first half of the digest. 128 bits cannot be guessed either.
    by_key: HashMap<[u8; 16], Arc<Tenant>>,
}

impl Roster {
    /// False if the name is taken.
    pub fn add(&mut self, tenant: Arc<Tenant>) -> bool {
        self.by_name.insert(Listed(tenant))
    }

    /// Returns the key's owner, which is another tenant if the key is taken.
    pub fn add_key(&mut self, key: &KeyDigest, tenant: &Arc<Tenant>) -> &Arc<Tenant> {
        self.by_key.entry(half(key)).or_insert_with(|| Arc::clone(tenant))
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.by_name.get(name).map(|listed| &listed.0)
    }

    pub fn with_key(&self, key: &KeyDigest) -> Option<&Arc<Tenant>> {
        self.by_key.get(&half(key))
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Arc<Tenant>> {
        self.by_name.iter().map(|listed| &listed.0)
    }

    /// Of a roster that is not in use yet: only a key then holds another reference to a tenant.
    pub fn keyless(&self) -> impl Iterator<Item = &Arc<Tenant>> {
        self.all().filter(|tenant| Arc::strong_count(tenant) == 1)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.all().map(|tenant| &*tenant.name)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = (&[u8; 16], &Arc<Tenant>)> {
        self.by_key.iter()
    }
}

fn half(key: &KeyDigest) -> [u8; 16] {
    key.0.as_chunks().0[0]
}

/// A tenant that compares as its name.
struct Listed(Arc<Tenant>);

impl Borrow<str> for Listed {
    fn borrow(&self) -> &str {
        &self.0.name
    }
}

impl Hash for Listed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name.hash(state);
    }
}

impl PartialEq for Listed {
    fn eq(&self, other: &Self) -> bool {
        self.0.name == other.0.name
    }
}

impl Eq for Listed {}
