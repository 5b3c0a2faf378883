//! A device's limits, by the names of `ibv_device_attr`.

use super::table::Field;
use super::{Limits, Problem, value};

/// Limits on what the emulator has none of.
const ALWAYS_ZERO: &[&str] = &[
    "max_ee",
    "max_ee_rd_atom",
    "max_ee_init_rd_atom",
    "max_rdd",
    "max_raw_ipv6_qp",
    "max_raw_ethy_qp",
    "max_fmr",
    "max_map_per_fmr",
];

macro_rules! named_limits {
    (attr: $($attr:ident)+; own: $($own:ident)+) => {
        impl Limits {
            pub(super) fn named(&self) -> Vec<(&'static str, u64)> {
                vec![
                    $((stringify!($attr), self.attr.$attr.into()),)+
                    $((stringify!($own), self.$own.into()),)+
                ]
            }

            /// Sets a limit to at most its default, which therefore fits.
            fn lower(&mut self, name: &str, to: u64) {
                match name {
                    $(stringify!($attr) => self.attr.$attr = to as _,)+
                    $(stringify!($own) => self.$own = to as _,)+
                    _ => {}
                }
            }
        }
    };
}

named_limits! {
    attr: max_mr_size max_dm_size max_qp max_qp_wr max_sge max_sge_rd max_cq max_cqe max_mr max_pd
        max_qp_rd_atom max_res_rd_atom max_qp_init_rd_atom max_mw max_mcast_grp max_mcast_qp_attach
        max_total_mcast_qp_attach max_ah max_srq max_srq_wr max_srq_sge max_pkeys;
    own: max_inline_data max_msg_sz
}

pub(super) fn read(field: Field<'_>) -> Result<Limits, Problem> {
    let mut limits = Limits::default();
    let mut ceilings = limits.named();
    ceilings.extend(ALWAYS_ZERO.iter().map(|&name| (name, 0)));
    let names: Vec<_> = ceilings.iter().map(|&(name, _)| name).collect();
    let table = field.table(&names)?;
    for (name, ceiling) in ceilings {
        let number = |text: &str| match name {
            "max_mr_size" | "max_dm_size" | "max_inline_data" | "max_msg_sz" => value::size(text),
            _ => value::integer(text, 0..=u64::MAX),
        };
        match table.parse(name, number)? {
            Some(limit) if limit > ceiling => {
                let message =
                    format!("{limit} is more than the emulator has; the most is {ceiling}");
                return Err(table.problem(name, message).of(name));
            }
            Some(limit) => limits.lower(name, limit),
            None => {}
        }
    }
    Ok(limits)
}
