//! Interning: equal values share one address for the life of the process, so comparing or hashing one is O(1).

use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::sync::{LazyLock, Mutex};

pub struct Interner<T: 'static>(LazyLock<Mutex<HashSet<&'static T>>>);

impl<T: Eq + Hash> Interner<T> {
    pub const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    pub fn intern(&self, value: T) -> Interned<T> {
        let mut known = self.0.lock().expect("no panic while interning");
        let shared = known.get(&value).copied().unwrap_or_else(|| Box::leak(Box::new(value)));
        known.insert(shared);
        Interned(shared)
    }
}

#[derive(Debug)]
pub struct Interned<T: 'static>(pub &'static T);

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Interned<T> {}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl<T> Eq for Interned<T> {}

impl<T> Hash for Interned<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}
