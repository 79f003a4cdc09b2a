//! One key's value in one layer (`defaults`, a group or an override), and how layers combine.

#[derive(Clone, Default)]
pub enum Layered<T> {
    #[default]
    Unset,
    /// `null`: as if no lower layer had set it.
    Cleared,
    /// Its error has been reported.
    Invalid,
    Set(T),
}

impl<T> Layered<T> {
    pub fn get(&self) -> Option<&T> {
        if let Self::Set(value) = self { Some(value) } else { None }
    }

    pub fn into_option(self) -> Option<T> {
        if let Self::Set(value) = self { Some(value) } else { None }
    }

    pub fn is_invalid(&self) -> bool {
        matches!(self, Self::Invalid)
    }

    pub fn is_unset(&self) -> bool {
        matches!(self, Self::Unset)
    }
}

impl<T: Clone> Layered<T> {
    pub fn cloned(&self) -> Option<T> {
        self.get().cloned()
    }

    /// This layer's value, or the lower layer's if this one is unset.
    pub fn over(&self, lower: &Self) -> Self {
        if self.is_unset() { lower.clone() } else { self.clone() }
    }

    /// For maps, which merge key by key.
    pub fn merged(&self, lower: &Self, merge: impl FnOnce(&T, &T) -> T) -> Self {
        match (self, lower) {
            (Self::Set(upper), Self::Set(lower)) => Self::Set(merge(upper, lower)),
            _ => self.over(lower),
        }
    }
}
