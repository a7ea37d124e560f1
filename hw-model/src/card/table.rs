//! A card's objects of one kind, by index. Each packet looks one up, so that takes two loads.

const PAGE_ENTRIES: usize = 64;

type Page<T> = [Option<Box<T>>; PAGE_ENTRIES];

pub struct Table<T> {
    /// Only those that have an object are there.
    pages: Vec<Option<Box<Page<T>>>>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { pages: Vec::new() }
    }
}

#[inline(always)]
fn place(index: u32) -> (usize, usize) {
    (index as usize / PAGE_ENTRIES, index as usize % PAGE_ENTRIES)
}

impl<T> Table<T> {
    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        let (page, entry) = place(index);
        self.pages.get(page)?.as_ref()?[entry].as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        let (page, entry) = place(index);
        self.pages.get_mut(page)?.as_mut()?[entry].as_deref_mut()
    }

    pub fn insert(&mut self, index: u32, object: T) {
        let (page, entry) = place(index);
        if page >= self.pages.len() {
            self.pages.resize_with(page + 1, || None);
        }
        let empty = || Box::new([const { None }; PAGE_ENTRIES]);
        self.pages[page].get_or_insert_with(empty)[entry] = Some(Box::new(object));
    }

    pub fn remove(&mut self, index: u32) -> Option<Box<T>> {
        let (page, entry) = place(index);
        let page = self.pages.get_mut(page)?;
        let object = page.as_mut()?[entry].take();
        page.take_if(|page| page.iter().all(Option::is_none));
        object
    }

    /// The objects, in the order of their indexes.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let pages = self.pages.iter().flatten();
        pages.flat_map(|page| page.iter().filter_map(Option::as_deref))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let pages = self.pages.iter_mut().flatten();
        pages.flat_map(|page| page.iter_mut().filter_map(Option::as_deref_mut))
    }
}
