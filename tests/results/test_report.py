from html.parser import HTMLParser

MARKUP = '<script>alert(1)<"$x^$&'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_every_part_and_needs_nothing_else(user, save):
    save("cpu", "old", 1, 2.0)
    save("cpu", "new", 2, 1.0, findings=[{"id": "no-compiler", "level": "warning", "message": "none", "fix": "add"}])
    save("cu121", "gpu", 3, 0.1, size=8000)
    user.write("results/cut-short.json", '{"format": 1, "crea')
    done = user("report")
    assert "skipped: results/cut-short.json" in done.stderr
    page = Page(user.folder / "results/report.html")
    assert page.tags.count("svg") == 3  # throughput at each size, and the one history
    for part in ("3 result(s)", "numpy old -> new", "warning: no-compiler", "cut-short.json", "8000 x 8000"):
        assert part in page.text
    assert all(link.startswith("#") for link in page.links)


def test_text_from_results_stays_text(user, save):
    finding = {"id": MARKUP, "level": "error", "message": MARKUP, "fix": MARKUP}
    for day in (1, 2):
        save(MARKUP, f"{day}{MARKUP}", day, 1.0, precision=MARKUP, findings=[finding], host={"name": MARKUP})
    user("report", "--output", "page.html")
    page = Page(user.folder / "page.html")
    assert "script" not in page.tags
    assert f"Fix: {MARKUP}" in page.text


def test_a_users_own_report_is_not_overwritten(user, save):
    save("cpu", "a", 1, 1.0)
    mine = user.write("results/report.html", "mine")
    assert "is in the way" in user("report", code=2).stderr
    assert mine.read_text() == "mine"


def test_it_opens_with_what_got_slower_and_names_every_line(user, save):
    names = [f"llama-finetune-long-context-cu{number}" for number in range(115, 129)]
    for name in names:
        save(name, "old", 1, 1.0, processes=(1.0,) * 5)
        save(name, "new", 2, 3.0 if name == names[-1] else 1.0, processes=(1.0,) * 5)
    user("report")
    text = Page(user.folder / "results/report.html").text
    slower = text[text.index("What got slower") : text.index("What changed")]
    assert [name for name in names if name in slower] == names[-1:]
    assert "matmul fp32 takes 3.00 times as long" in slower
    for part in text.partition("Throughput")[2].partition("Doctor")[0].split("History across builds"):
        assert all(name in part for name in names)
