//! Interning: equal values share one address for the life of the process, so comparing or hashing one is O(1).
//!
//! It takes no lock, since a fork while another thread held one would block the child for ever.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use once_cell::race::OnceBox;

const BUCKETS: usize = 1024;

/// A hash table whose chains only grow.
pub struct Interner<T>([OnceBox<Entry<T>>; BUCKETS]);

struct Entry<T> {
    value: T,
    next: OnceBox<Self>,
}

impl<T: Clone + Eq + Hash> Interner<T> {
    #[expect(clippy::new_without_default, reason = "it is of use only in a static")]
    pub const fn new() -> Self {
        Self([const { OnceBox::new() }; BUCKETS])
    }

    pub fn intern(&'static self, value: T) -> Interned<T> {
        let mut link = &self.0[BuildHasherDefault::<DefaultHasher>::new().hash_one(&value) as usize % BUCKETS];
        loop {
            let entry = link.get_or_init(|| Box::new(Entry { value: value.clone(), next: OnceBox::new() }));
            if entry.value == value {
                return Interned(&entry.value);
            }
            link = &entry.next;
        }
    }
}

#[derive(Clone, Debug)]
pub struct Interned<T: 'static>(pub &'static T);

impl<T: Clone> Copy for Interned<T> {}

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
