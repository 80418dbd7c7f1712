"""Made-up captions with the Markdown, punctuation and symbols that vision-language models write."""

# ruff: noqa: RUF001
import random

# A newline within a sentence is held as this character until the captions are built, so that it splits no line.
_NEWLINE_PLACEHOLDER = "\x00"

SENTENCES = """\
The image shows a **red** 1965 Ford Mustang parked outside St. Mary's Church, approx. 10 ft. from the curb.
A sign reads "Don't Walk" — it's glowing orange, and the pedestrians (three of them) aren't moving.
“Fresh Bread” is written above the door; loaves cost $3.50, €4 or £2.99 each, i.e. 20% off!
She’s wearing a well-worn, navy-blue T-shirt with the words ‘I ❤️ NY’ on it 😀🎉.
### Description:\\n- **Foreground:** two dogs' bowls\\n- *Background:* a 6'2" man, e.g. the owner
1. A clock shows 3:45 p.m. 2. It's 72°F (22 °C) outside. 3. Wind: 15 km/h, N/A for gusts...
The U.S. flag flies at No. 10, next to an AT&T store and Dr. Smith's office, etc. The sky is clear.
He cannot reach the 2 1/2-inch nail, so he's gonna use a 3.5mm bit & a 1,000-watt drill?!
Visit www.example.com or https://example.org/a_b?c=1, mail info@example.com, call (555) 123-4567.
A `code` block [with a link](http://example.com/x) and ~~struck~~ text | col 1 | col 2 |
<image> A café in São Paulo serves crème brûlée – ½ portion, 5¢ extra™ </s>
It looks like the '90s: rock 'n' roll posters, ol' records, s'mores and ma'am's o'clock tea.
They've got 4x4 trucks, #1 fans, @home signs, C++ books, a 1920×1080 screen, and/or 24/7 Wi-Fi :)
The letter "B". Plan C. The shelf holds vol. 2, Fig. 3 and a J. K. Rowling book, c. 2001-2007.
Mt. Fuji rises 3,776 m above Main Ave. vs. Acme Inc. on Jan. 5th, 12/25/2020; score: -3 to +4.
WON'T you look?! I'd say it's "a 'nested' quote", “‘twice’”, in {braces} and [brackets]…
""".replace("\\n", _NEWLINE_PLACEHOLDER).splitlines()


def vlm_captions(count, seed=0):
    """Returns all of `SENTENCES`, and then captions that join random fragments of them, up to `count` in all."""
    rng = random.Random(seed)
    captions = list(SENTENCES)
    while len(captions) < count:
        fragment_count = rng.randint(1, 4)
        fragments = [_random_fragment(rng) for _ in range(fragment_count)]
        captions.append(" ".join(fragments))
    return [caption.replace(_NEWLINE_PLACEHOLDER, "\n") for caption in captions]


def _random_fragment(rng):
    """Returns up to 25 consecutive words of a random sentence."""
    words = rng.choice(SENTENCES).split(" ")
    start = rng.randrange(len(words)) if rng.random() < 0.7 else 0
    length = rng.randint(1, 25)
    return " ".join(words[start : start + length])
