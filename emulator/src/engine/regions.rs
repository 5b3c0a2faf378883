//! Memory regions, and the pinning of the program's memory for them.

use std::sync::Arc;

use softverbs_device::abi::IBV_ACCESS_OPTIONAL_RANGE;
use softverbs_device::{Access, Dm, Mr, Mw, Pd, Region};

use super::keys::{Grant, Role};
use super::refusal::{find, owned};
use super::{Context, Nic, Verdict};
use crate::fabric::Quota;
use crate::gpu::Aperture;
use crate::memory::Lent;

/// A device ignores the bits of this range that it does not know.
const OPTIONAL_ACCESS: Access = Access::from_bits_retain(IBV_ACCESS_OPTIONAL_RANGE);
const KNOWN_ACCESS: Access = Access::from_bits_retain(0xff).union(OPTIONAL_ACCESS);

pub(super) fn check_access(access: Access) -> Verdict {
    if !KNOWN_ACCESS.contains(access) {
        refuse!(
            EINVAL,
            "the access flags {:#x} have unknown bits",
            access.bits()
        );
    }
    if access.contains(Access::ON_DEMAND) {
        refuse!(EOPNOTSUPP, "the device has no on-demand paging");
    }
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
    {
        refuse!(
            EINVAL,
            "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE too"
        );
    }
    Ok(())
}

impl Grant {
    fn region(&self) -> Region {
        Region {
            mr: Mr(self.handle),
            lkey: self.key,
            rkey: self.key,
        }
    }

    fn pinned(&self) -> u64 {
        match (&self.role, self.memory) {
            (
                Role::Region {
                    dm: None,
                    gpu: None,
                    ..
                },
                Some(memory),
            ) => memory.pages().1,
            _ => 0,
        }
    }
}

impl Nic {
    /// Checks that memory could be pinned, once `released` bytes have been given back.
    fn check_pinning(
        &self,
        context: Context,
        memory: Lent,
        access: Access,
        released: u64,
    ) -> Verdict {
        let (length, largest) = (memory.length(), self.limits(context).attr.max_mr_size);
        if length == 0 {
            refuse!(EINVAL, "the region is empty");
        }
        if length > largest {
            refuse!(
                EINVAL,
                "the region has {length} bytes, and max_mr_size is {largest}"
            );
        }
        let needed = memory.pages().1;
        if let Some(left) = self
            .memlock_left
            .filter(|left| left.saturating_add(released) < needed)
        {
            let limit = self.world.host(context.port).memlock.unwrap_or_default();
            refuse!(
                ENOMEM,
                "it would lock {needed} bytes, with {} of the memlock limit of {limit} in use; \
                 raise it with ulimit -l",
                limit - left
            );
        }
        let writable = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        if memory.populate(writable).is_err() {
            let state = if writable {
                "mapped and writable"
            } else {
                "mapped"
            };
            refuse!(EFAULT, "not all of the {length} bytes are {state}");
        }
        Ok(())
    }

    fn repin(&mut self, released: u64, pinned: u64) {
        self.memlock_left = self.memlock_left.map(|left| left + released - pinned);
    }

    pub(super) fn add_region(
        &mut self,
        (owner, pd): (Context, Pd),
        (memory, iova): (Lent, u64),
        access: Access,
        (dm, gpu): (Option<Dm>, Option<Arc<Aperture>>),
    ) -> Verdict<Region> {
        self.enter_domain(owner, pd, Quota::Mr)?;
        let (handle, key) = self.keys.issue();
        let iova = if access.contains(Access::ZERO_BASED) {
            0
        } else {
            iova
        };
        let role = Role::Region {
            windows: 0,
            dm,
            gpu,
        };
        let grant = Grant {
            owner,
            handle,
            key,
            pd,
            iova,
            access,
            memory: Some(memory),
            role,
            last_write: 0.into(),
        };
        let region = grant.region();
        self.repin(0, grant.pinned());
        self.keys.insert(grant);
        Ok(region)
    }

    pub(crate) fn reg_mr(
        &mut self,
        context: Context,
        pd: Pd,
        (memory, iova): (Lent, u64),
        access: Access,
    ) -> Verdict<Region> {
        check_access(access)?;
        self.check_pinning(context, memory, access, 0)?;
        self.add_region((context, pd), (memory, iova), access, (None, None))
    }

    pub(crate) fn reg_gpu_mr(
        &mut self,
        place: (Context, Pd),
        (aperture, iova): (Aperture, u64),
        access: Access,
    ) -> Verdict<Region> {
        check_access(access)?;
        let aperture = Arc::new(aperture);
        let memory = Lent::behind(&aperture);
        self.add_region(place, (memory, iova), access, (None, Some(aperture)))
    }

    /// A region that no window is bound to.
    fn idle_region(&mut self, context: Context, mr: Mr) -> Verdict<&mut Grant> {
        let grant = owned(self.keys.by_handle(mr.0), context)?;
        match grant.role {
            Role::Region { windows: 0, .. } => Ok(grant),
            Role::Region { windows, .. } => {
                refuse!(EBUSY, "{windows} windows are bound to the region")
            }
            Role::Window { .. } => refuse!(EINVAL, "the handle is a window's"),
        }
    }

    pub(crate) fn rereg_mr(
        &mut self,
        context: Context,
        mr: Mr,
        span: Option<(Lent, u64)>,
        pd: Option<Pd>,
        access: Option<Access>,
    ) -> Verdict<Region> {
        let old = self.idle_region(context, mr)?;
        let (
            Role::Region {
                dm: None,
                gpu: None,
                ..
            },
            Some(old_memory),
        ) = (&old.role, old.memory)
        else {
            refuse!(EOPNOTSUPP, "a region of device memory cannot be changed");
        };
        let (old_pd, released) = (old.pd, old.pinned());
        let (memory, iova) = span.unwrap_or((old_memory, old.iova));
        let (pd, access) = (pd.unwrap_or(old.pd), access.unwrap_or(old.access));
        check_access(access)?;
        self.check_pinning(context, memory, access, released)?;
        find(&mut self.domains, pd.0, context)?.users += 1;
        find(&mut self.domains, old_pd.0, context)?.users -= 1;
        self.repin(released, memory.pages().1);
        let grant = self.idle_region(context, mr)?;
        (grant.memory, grant.pd, grant.access) = (Some(memory), pd, access);
        grant.iova = if access.contains(Access::ZERO_BASED) {
            0
        } else {
            iova
        };
        Ok(grant.region())
    }

    pub(crate) fn dereg_mr(&mut self, context: Context, mr: Mr) -> Verdict {
        self.idle_region(context, mr)?;
        if let Some(grant) = self.keys.remove(mr.0) {
            self.repin(grant.pinned(), 0);
            self.leave_domain(context, grant.pd, Quota::Mr);
            if let Role::Region { dm: Some(dm), .. } = grant.role {
                self.device_memory
                    .entry(dm.0)
                    .and_modify(|memory| memory.regions -= 1);
            }
        }
        Ok(())
    }

    /// Destroys a context's windows, and then its regions.
    pub(super) fn remove_keys(&mut self, context: Context) {
        let owned = self.keys.all().filter(|grant| grant.owner == context);
        let is_region = |grant: &Grant| matches!(grant.role, Role::Region { .. });
        let mut handles: Vec<_> = owned
            .map(|grant| (is_region(grant), grant.handle))
            .collect();
        handles.sort_unstable();
        for (is_region, handle) in handles {
            _ = match is_region {
                true => self.dereg_mr(context, Mr(handle)),
                false => self.dealloc_mw(context, Mw(handle)),
            };
        }
    }
}
