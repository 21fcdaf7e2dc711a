#![no_main]

use tiphys_lang::cron::Schedule;
use tiphys_model::Time;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (spec, zone) = text.split_once('\n').map_or((text, None), |(spec, zone)| (spec, Some(zone)));
    let Ok(schedule) = Schedule::parse(spec, zone) else { return };
    // The epoch, and a second before the clocks of New York go forward and back.
    for time in [0, 1_710_053_999_000, 1_730_613_599_000].map(Time) {
        assert!(schedule.next_after(time).is_none_or(|next| next > time));
    }
});
