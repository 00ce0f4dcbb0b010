import java.time.Duration;
import java.util.Locale;
import java.util.Scanner;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;

/** The work of empty_tasks.c on the JDK's fixed pool. Each line of input is a run: SECONDS THREADS. */
public class EmptyTasks {
    static final int BATCH = 100_000;

    static Duration cpu() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow();
    }

    static void run(double seconds, int threads) throws InterruptedException {
        ExecutorService pool = Executors.newFixedThreadPool(threads);
        AtomicLong ran = new AtomicLong();
        Semaphore batchDone = new Semaphore(0);
        Runnable task = () -> {
            if (ran.incrementAndGet() % BATCH == 0) batchDone.release();
        };
        long submitted = 0, began = System.nanoTime();
        Duration cpuBefore = cpu();
        do {
            for (int i = 0; i < BATCH; i++) pool.execute(task);
            submitted += BATCH;
            batchDone.acquire();
        } while (System.nanoTime() - began < seconds * 1e9);
        System.out.println(String.format(Locale.ROOT, "count=%d seconds=%f wrong=%d cpu=%f", submitted,
                (System.nanoTime() - began) / 1e9, Math.abs(submitted - ran.get()),
                cpu().minus(cpuBefore).toMillis() / 1e3));
        pool.shutdown();
    }

    public static void main(String[] arguments) throws InterruptedException {
        Scanner input = new Scanner(System.in);
        while (input.hasNext()) run(Double.parseDouble(input.next()), Integer.parseInt(input.next()));
    }
}
