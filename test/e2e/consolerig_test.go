package e2e

import (
	"fmt"
	"strings"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

// consoleTab is Chromium on a hub's console. A script error or a breach of the content policy fails the test.
type consoleTab struct {
	browser
	hub *testHub
}

// inPage is in scope for the expressions of a consoleTab. Where a dialog is open, only that can be used.
const inPage = `
	const $ = (css) => document.querySelector(css), $$ = (css) => [...document.querySelectorAll(css)];
	const top = $$("dialog").at(-1) ?? document.body, words = (e) => e.innerText.replace(/\s+/g, " ").trim();
	const names = (e) => [e.ariaLabel, e.labels?.[0]?.firstChild.textContent, e.innerText].filter(Boolean).map((name) => name.replace(/\s+/g, " ").trim());
	const controls = [...top.querySelectorAll("a, button, input, select, textarea, summary")].filter((e) => e.checkVisibility() && !e.closest("[aria-busy=true]"));
	const control = (name) => controls.findLast((e) => names(e).includes(name)) ?? controls.find((e) => words(e.labels?.[0] ?? e).startsWith(name));
`

func (h *testHub) console() consoleTab {
	h.w.Helper()
	c := consoleTab{h.w.newBrowser(), h}
	messages, done := chromedp.Console(c.ctx), make(chan struct{})
	var faults []string
	go func() {
		defer close(done)
		for m, err := range messages {
			// Chromium also reports each call that the hub refuses.
			if err != nil || m.Text == "the test is over" {
				return
			} else if (m.IsException() || m.Type == chromedp.ConsoleError) && m.Source != "network" && (m.URL == "" || strings.HasPrefix(m.URL, h.url)) {
				faults = append(faults, fmt.Sprintf("%s (%s:%d)", m.Text, m.URL, m.Line))
			}
		}
	}()
	h.w.Cleanup(func() {
		_, _ = chromedp.Run(c.ctx, chromedp.Evaluate[bool](`!console.log("the test is over")`)) // or else the browser has gone
		if <-done; len(faults) > 0 {
			h.w.Errorf("the page has reported:\n%.4000s", strings.Join(faults, "\n"))
		}
	})
	c.check(chromedp.Do(c.ctx, chromedp.EmulateViewport(1440, 900), chromedp.Navigate(h.url+"/")))
	return c
}

func evaluate[T any](c consoleTab, expression string) (T, error) {
	return chromedp.Run(c.ctx, chromedp.Evaluate[T]("(async () => {"+inPage+"return "+expression+"})()", chromedp.EvalAwaitPromise))
}

// until waits until each expression is truthy.
func (c consoleTab) until(expressions ...string) {
	c.Helper()
	for _, expression := range expressions {
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(40 * time.Millisecond) {
			ok, err := evaluate[bool](c, "Boolean("+expression+")")
			if ok {
				break
			} else if time.Now().After(deadline) {
				page, _ := evaluate[string](c, `location.href + "\n" + words(top) + "\nfocus: " + document.activeElement.outerHTML.slice(0, 200)`)
				c.Fatalf("gave up waiting for %s (%v) on %.6000s", expression, err, page)
			}
		}
	}
}

// shows waits until the page, or its open dialog, has each text. All white space counts as one space.
func (c consoleTab) shows(texts ...string) {
	c.Helper()
	for _, text := range texts {
		c.until(fmt.Sprintf("words(top).includes(%s)", c.jsonOf(text)))
	}
}

// offers checks which of these buttons the page has.
func (c consoleTab) offers(want bool, names ...string) {
	c.Helper()
	for _, name := range names {
		c.until(fmt.Sprintf("controls.some((e) => names(e).includes(%s) && e.ariaDisabled != 'true') == %v", c.jsonOf(name), want))
	}
}

// click uses the mouse on the controls with these names, one after the other.
func (c consoleTab) click(names ...string) {
	c.Helper()
	for _, name := range names {
		// It must hold still, and nothing may cover it.
		c.until(fmt.Sprintf(`await (async (e) => {
			e.scrollIntoView({block: "center"});
			const middle = ({x, y, width, height} = e.getClientRects()[0]) => [x + width / 2, y + height / 2];
			window.target = middle();
			await new Promise((done) => setTimeout(done, 30));
			return e.ariaDisabled != "true" && !$(".loading") && String(middle()) == target && e.contains(document.elementFromPoint(...target));
		})(control(%s))`, c.jsonOf(name)))
		at, err := evaluate[[2]float64](c, "target")
		c.check(err, chromedp.Do(c.ctx, chromedp.MouseClickXY(at[0], at[1])))
	}
}

// fill replaces the text of a field.
func (c consoleTab) fill(name, text string) {
	c.Helper()
	c.until(fmt.Sprintf(`((e) => (e.focus(), e.select(), e == document.activeElement))(control(%s))`, c.jsonOf(name)))
	_, err := chromedp.Call(c.ctx, input.InsertText, input.InsertTextParams{Text: text})
	c.check(err)
}

// choose picks an option of a menu, whose list Chromium draws outside the page.
func (c consoleTab) choose(name, value string) {
	c.Helper()
	c.until(fmt.Sprintf(`((e, value) => (e.value = value) && e.value == value && ["input", "change"].map((type) => e.dispatchEvent(new Event(type))))(controls.find((e) => e.options && names(e).includes(%s)), %s)`,
		c.jsonOf(name), c.jsonOf(value)))
}

func (c consoleTab) press(keys string) {
	c.Helper()
	for _, key := range strings.Split(keys, "") {
		if key <= " " {
			c.check(chromedp.Do(c.ctx, chromedp.KeyEvent(key)))
			continue
		}
		// KeyEvent would type the character even where the page has taken the key for itself.
		_, err := chromedp.Call(c.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "keyDown", Key: key, Text: key})
		c.check(err)
	}
}

// tabTo presses Tab until the control with this name has focus, which must then show.
func (c consoleTab) tabTo(name string) {
	c.Helper()
	c.offers(true, name)
	for range 80 {
		if there, _ := evaluate[bool](c, fmt.Sprintf("names(document.activeElement).includes(%s)", c.jsonOf(name))); there {
			c.until(`getComputedStyle(document.activeElement).outlineStyle == "solid"`)
			return
		}
		c.press(kb.Tab)
	}
	c.Fatalf("Tab does not reach %q", name)
}

func (c consoleTab) signIn(token string) {
	c.Helper()
	c.fill("Token", token)
	c.press(kb.Enter)
	c.until(`$("#app h1")`)
}

// visit goes to an address within the console, and waits until that has loaded.
func (c consoleTab) visit(fragment string) {
	c.Helper()
	_, err := evaluate[bool](c, fmt.Sprintf(`new Promise((done) => { addEventListener("hashchange", () => done(true)); const was = location.hash; location.hash = %s; was == location.hash && done(true) })`, c.jsonOf(fragment)))
	c.check(err)
	c.until(`!$(".loading, [aria-busy=true]")`)
}

// confirm presses a dialog's button, and waits for what the console then announces.
func (c consoleTab) confirm(button, announcement string) {
	c.Helper()
	c.until(`$("dialog form")`, `!new MutationObserver((_, observer) => { said = words($("#announcements")); observer.disconnect(); $("#announcements button").click() })
		.observe($("#announcements"), {childList: true}) && !(window.said = "")`)
	c.click(button)
	c.until(`!$("dialog") && said`)
	if said, err := evaluate[string](c, "said"); err != nil || !strings.Contains(said, announcement) {
		c.Fatalf("the console says %q (%v), want %q", said, err, announcement)
	}
}
