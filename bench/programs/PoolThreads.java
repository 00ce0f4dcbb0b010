// Many threads on one HikariCP pool, with pgJDBC. It takes the same input as pool_threads.c, with a JDBC URL.

import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Arrays;
import java.util.Locale;
import java.util.Scanner;
import java.util.concurrent.Phaser;
import java.util.concurrent.ThreadLocalRandom;
import java.util.stream.LongStream;

public class PoolThreads {
    enum Phase { WARMING_UP, MEASURING, STOPPED }

    static final long WARM_UP_MILLISECONDS = 200;

    static volatile Phase phase;
    static HikariDataSource pool;
    static String sql;
    static int rowCount;

    static class Client extends Thread {
        final Phaser allStarted;
        final LongStream.Builder latencies = LongStream.builder();
        long count, wrong;

        Client(Phaser allStarted) {
            this.allStarted = allStarted;
        }

        @Override
        public void run() {
            allStarted.arriveAndAwaitAdvance();
            try {
                count = query();
            } catch (SQLException failure) {
                failure.printStackTrace();
                wrong++;
            }
        }

        long query() throws SQLException {
            long done = 0;
            while (phase != Phase.STOPPED) {
                long started = System.nanoTime();
                wrong += lookUp(1 + ThreadLocalRandom.current().nextInt(rowCount)) ? 0 : 1;
                if (phase != Phase.WARMING_UP) {
                    latencies.add(System.nanoTime() - started);
                }
                done += phase == Phase.MEASURING ? 1 : 0;
            }
            return done;
        }
    }

    // pgJDBC keeps the statement prepared on the server from its fifth use on a connection.
    static boolean lookUp(int id) throws SQLException {
        try (Connection connection = pool.getConnection();
             PreparedStatement statement = connection.prepareStatement(sql)) {
            statement.setInt(1, id);
            try (ResultSet rows = statement.executeQuery()) {
                return rows.next() && rows.getInt(3) == id * 7 % 1000;
            }
        }
    }

    // A pool of fixed size, as HikariCP's documentation recommends.
    static void openPool(String url, int size) throws InterruptedException {
        if (pool != null && pool.getMaximumPoolSize() == size) {
            return;
        } else if (pool != null) {
            pool.close();
        }
        HikariConfig config = new HikariConfig();
        config.setJdbcUrl(url);
        config.setMaximumPoolSize(size);
        pool = new HikariDataSource(config);
        while (pool.getHikariPoolMXBean().getTotalConnections() < size) {
            Thread.sleep(5);
        }
    }

    static long cpuNanoseconds() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    }

    static void run(int threads, double seconds) throws InterruptedException {
        phase = Phase.WARMING_UP;
        Phaser allStarted = new Phaser(threads + 1);
        Client[] clients = new Client[threads];
        for (int i = 0; i < threads; i++) {
            clients[i] = new Client(allStarted);
            clients[i].start();
        }
        allStarted.arriveAndAwaitAdvance();
        Thread.sleep(WARM_UP_MILLISECONDS);
        long cpu = cpuNanoseconds();
        long started = System.nanoTime();
        phase = Phase.MEASURING;
        Thread.sleep((long) (seconds * 1000));
        phase = Phase.STOPPED;
        seconds = (System.nanoTime() - started) / 1e9;
        cpu = cpuNanoseconds() - cpu;

        long count = 0, wrong = 0;
        for (Client client : clients) {
            client.join();
            count += client.count;
            wrong += client.wrong;
        }
        long[] times = Arrays.stream(clients).flatMapToLong(client -> client.latencies.build()).sorted().toArray();
        System.out.printf(Locale.ROOT, "count=%d seconds=%g wrong=%d cpu=%g p50=%g p99=%g slowest=%g%n", count, seconds,
            wrong, cpu / 1e9, times[times.length / 2] / 1e9, times[(int) (times.length * 99L / 100)] / 1e9,
            times[times.length - 1] / 1e9);
    }

    public static void main(String[] arguments) throws InterruptedException {
        sql = arguments[1].replace("$1", "?");
        rowCount = Integer.parseInt(arguments[2]);
        for (Scanner input = new Scanner(System.in); input.hasNextLine();) {
            String[] words = input.nextLine().split(" ");
            openPool(arguments[0], Integer.parseInt(words[1]));
            run(Integer.parseInt(words[0]), Double.parseDouble(words[2]));
        }
    }
}
